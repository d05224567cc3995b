# A CSI driver with the registrar and liveness probe sidecars. Unmodified, it runs nodeplug's sample driver, whose
# volumes are directories on the node. To run your own driver, replace the image and the arguments, and replace every
# occurrence of csi.example.com with your driver's name.
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata: {name: csi.example.com}
spec:
  # If this is true, a pod waits until a controller has attached its volume.
  attachRequired: false
  fsGroupPolicy: File
---
# Neither sidecar calls the API server.
apiVersion: v1
kind: ServiceAccount
metadata: {name: csi-example, namespace: kube-system}
automountServiceAccountToken: false
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: csi-example, namespace: kube-system}
spec:
  selector:
    matchLabels: {app: csi-example}
  template:
    metadata:
      labels: {app: csi-example}
    spec:
      serviceAccountName: csi-example
      priorityClassName: system-node-critical
      nodeSelector: {kubernetes.io/os: linux}
      # The driver must run on every node that can run a pod, including a node with a startup taint that is removed only
      # after this driver has registered.
      tolerations: [{operator: Exists}]
      containers:
        - name: driver
          image: localhost/nodeplug:0.1.0
          args:
            - mock
            - csi
            - --name=csi.example.com
            - --endpoint=unix:///csi/csi.sock
            - --node-id=$(NODE_NAME)
            - --volume-dir=/volumes
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          securityContext: {privileged: true}
          # These probes go to the liveness sidecar and not to the registrar. The registrar exits if the kubelet keeps
          # rejecting the driver, and that must not restart a driver whose volumes are in use.
          startupProbe:
            httpGet: {path: /healthz, port: 9808}
            timeoutSeconds: 5
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: 9808}
            timeoutSeconds: 5
          volumeMounts:
            - {name: endpoint, mountPath: /csi}
            - {name: volumes, mountPath: /volumes}
            # The paths in the kubelet's requests are paths on the node, so these two directories must be mounted at the
            # same paths in the container.
            - {name: pods, mountPath: /var/lib/kubelet/pods, mountPropagation: Bidirectional}
            - {name: staging, mountPath: /var/lib/kubelet/plugins/kubernetes.io/csi, mountPropagation: Bidirectional}
            # A container's own /dev does not show devices that are attached after the container has started.
            - {name: devices, mountPath: /dev}
        - name: registrar
          image: localhost/nodeplug-registrar:0.1.0
          args:
            - --csi-address=/csi/csi.sock
            - --kubelet-registration-path=/var/lib/kubelet/plugins/csi.example.com/csi.sock
            - --http-endpoint=:9809
          readinessProbe:
            httpGet: {path: /readyz, port: 9809}
            timeoutSeconds: 3
            periodSeconds: 5
          resources: &sidecar-resources
            requests: {cpu: 5m, memory: 8Mi}
            limits: {memory: 32Mi}
          securityContext: &sidecar-security
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: endpoint, mountPath: /csi}
            - {name: registry, mountPath: /registration}
        - name: liveness
          image: localhost/nodeplug-livenessprobe:0.1.0
          args: [--csi-address=/csi/csi.sock, "--http-endpoint=:9808"]
          resources: *sidecar-resources
          securityContext: *sidecar-security
          volumeMounts:
            - {name: endpoint, mountPath: /csi}
      volumes:
        - name: endpoint
          hostPath: {path: /var/lib/kubelet/plugins/csi.example.com, type: DirectoryOrCreate}
        - name: registry
          hostPath: {path: /var/lib/kubelet/plugins_registry, type: Directory}
        - name: pods
          hostPath: {path: /var/lib/kubelet/pods, type: Directory}
        # The kubelet stages volumes in this directory, and also publishes block volumes there.
        - name: staging
          hostPath: {path: /var/lib/kubelet/plugins/kubernetes.io/csi, type: DirectoryOrCreate}
        - name: devices
          hostPath: {path: /dev, type: Directory}
        - name: volumes
          hostPath: {path: /var/lib/csi.example.com, type: DirectoryOrCreate}

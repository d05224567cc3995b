# A CSI driver with nodeplug-registrar beside it. Put in your own images and your driver's name.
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
      containers:
        - name: driver
          image: example.com/csi-driver
          args: [--endpoint=unix:///csi/csi.sock]
          securityContext: {privileged: true}
          # The registrar calls the driver's Probe, so no livenessprobe sidecar is needed.
          livenessProbe:
            httpGet: {path: /healthz/driver, port: 9809}
            timeoutSeconds: 3
          startupProbe:
            httpGet: {path: /healthz/driver, port: 9809}
            timeoutSeconds: 3
            failureThreshold: 60
          volumeMounts:
            - {name: endpoint, mountPath: /csi}
            - {name: pods, mountPath: /var/lib/kubelet/pods, mountPropagation: Bidirectional}
        - name: registrar
          image: example.com/nodeplug-registrar
          args:
            - --csi-address=/csi/csi.sock
            - --kubelet-registration-path=/var/lib/kubelet/plugins/csi.example.com/csi.sock
            - --http-endpoint=:9809
          readinessProbe:
            httpGet: {path: /readyz, port: 9809}
            timeoutSeconds: 3
          volumeMounts:
            - {name: endpoint, mountPath: /csi}
            - {name: registry, mountPath: /registration}
      volumes:
        - name: endpoint
          hostPath: {path: /var/lib/kubelet/plugins/csi.example.com, type: DirectoryOrCreate}
        - name: registry
          hostPath: {path: /var/lib/kubelet/plugins_registry, type: Directory}
        - name: pods
          hostPath: {path: /var/lib/kubelet/pods, type: Directory}

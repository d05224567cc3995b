# Runs `nodeplug doctor` once on a node. Put in the node's name, then read `kubectl logs nodeplug-doctor`.
# It reads the cluster with the kubelet's kubeconfig. `nodeplug doctor --node NAME --image IMAGE` needs no manifest.
apiVersion: v1
kind: ServiceAccount
metadata: {name: nodeplug-doctor}
automountServiceAccountToken: false
---
apiVersion: v1
kind: Pod
metadata: {name: nodeplug-doctor}
spec:
  nodeName: my-node
  restartPolicy: Never
  # These give it the kubelet's command line and the node's host name.
  hostPID: true
  hostNetwork: true
  serviceAccountName: nodeplug-doctor
  tolerations: [{operator: Exists}]
  containers:
    - name: doctor
      image: localhost/nodeplug:0.1.0
      command: [/nodeplug, doctor, --host-root, /host]
      securityContext: {privileged: true, runAsUser: 0}
      volumeMounts: [{name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}]
  volumes: [{name: host, hostPath: {path: /}}]

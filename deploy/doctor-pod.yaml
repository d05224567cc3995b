# Runs `nodeplug doctor` once on a node. Put in the node's name and your image, then read `kubectl logs nodeplug-doctor`.
# For the checks against the cluster, add --kubeconfig with the kubelet's own, which the output names.
apiVersion: v1
kind: Pod
metadata: {name: nodeplug-doctor}
spec:
  nodeName: my-node
  restartPolicy: Never
  # These give it the kubelet's command line and the node's host name.
  hostPID: true
  hostNetwork: true
  automountServiceAccountToken: false
  tolerations: [{operator: Exists}]
  containers:
    - name: doctor
      image: example.com/nodeplug
      command: [/nodeplug, doctor, --host-root, /host]
      securityContext: {privileged: true, runAsUser: 0}
      volumeMounts: [{name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}]
  volumes: [{name: host, hostPath: {path: /}}]

# Runs `nodeplug doctor` once on a node. The pod uses the kubelet's kubeconfig to read from the API server. Set nodeName
# below, apply this file, and read the report with `kubectl logs nodeplug-doctor`.
#
# `nodeplug doctor --node NAME --image IMAGE` is an alternative that needs no manifest.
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
  # hostPID lets doctor read the kubelet's command line, and hostNetwork gives it the node's host name.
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

# A pod that writes a file to a volume of the sample driver in csi-daemonset.yaml. `kubectl logs csi-example` shows the
# file's content.
apiVersion: v1
kind: PersistentVolume
metadata: {name: csi-example}
spec:
  capacity: {storage: 1Gi}
  accessModes: [ReadWriteOnce]
  csi: {driver: csi.example.com, volumeHandle: first}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: csi-example}
spec:
  volumeName: csi-example
  storageClassName: ""
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 1Gi}}
---
apiVersion: v1
kind: Pod
metadata: {name: csi-example}
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  containers:
    - name: writer
      image: busybox:1
      command: [sh, -c, "echo hello >>/data/file && cat /data/file"]
      volumeMounts: [{name: data, mountPath: /data}]
  volumes: [{name: data, persistentVolumeClaim: {claimName: csi-example}}]

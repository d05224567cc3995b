# A running pod with one CSI volume, at 12:00. Each test patches these objects.
nodes:
  n1:
    metadata: {labels: {zone: a}}
    status: {conditions: [{type: Ready, status: "True"}]}
csidrivers:
  disk.example.com: {spec: {attachRequired: false}}
csinodes:
  n1: {spec: {drivers: [{name: disk.example.com, nodeID: n1}]}}
storageclasses:
  fast: {provisioner: disk.example.com}
persistentvolumes:
  pv-data:
    spec:
      accessModes: [ReadWriteOnce]
      capacity: {storage: 1Gi}
      storageClassName: fast
      persistentVolumeReclaimPolicy: Delete
      claimRef: {namespace: shop, name: data, uid: data}
      csi: {driver: disk.example.com, volumeHandle: disk-1}
    status: {phase: Bound}
persistentvolumeclaims:
  shop/data:
    spec:
      accessModes: [ReadWriteOnce]
      resources: {requests: {storage: 1Gi}}
      storageClassName: fast
      volumeName: pv-data
    status: {phase: Bound, capacity: {storage: 1Gi}}
pods:
  shop/web:
    spec:
      nodeName: n1
      containers: [{name: app, volumeMounts: [{name: data, mountPath: /data}]}]
      volumes: [{name: data, persistentVolumeClaim: {claimName: data}}]
    status:
      phase: Running
      startTime: "2026-01-01T11:00:00Z"
      containerStatuses: [{name: app, state: {running: {startedAt: "2026-01-01T11:00:05Z"}}}]

# What `nodeplug volume mount-pod` and a pod's DRA claims need under the service account of rbac.yaml.
#
# This reads every Secret and gets a token of every service account, since RBAC cannot limit either to one node's pods.
# Prefer the node's own identity, which is so limited, and needs none of this.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: nodeplug-pod-volumes}
rules:
  - {apiGroups: [""], resources: [pods, persistentvolumeclaims, persistentvolumes, secrets], verbs: [get]}
  - {apiGroups: [""], resources: [serviceaccounts/token], verbs: [create]}
  - {apiGroups: [storage.k8s.io], resources: [csidrivers, volumeattachments], verbs: [get]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: nodeplug-pod-volumes}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: nodeplug-pod-volumes}
subjects: [{kind: ServiceAccount, name: nodeplug, namespace: kube-system}]

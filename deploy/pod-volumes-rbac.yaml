# The additional permissions that the service account in rbac.yaml needs for `nodeplug volume mount-pod` and for a pod's
# DRA claims. If you can, run nodeplug with the node's own credentials instead. You then do not need this file, and
# nodeplug can read only the objects that the node's pods refer to.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: nodeplug-pod-volumes}
rules:
  - {apiGroups: [""], resources: [pods, persistentvolumeclaims, persistentvolumes], verbs: [get]}
  - {apiGroups: [""], resources: [persistentvolumeclaims/status], verbs: [patch]}
  - {apiGroups: [""], resources: [events], verbs: [create, patch]}
  - {apiGroups: [storage.k8s.io], resources: [csidrivers, volumeattachments], verbs: [get]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: nodeplug-pod-volumes}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: nodeplug-pod-volumes}
subjects: [{kind: ServiceAccount, name: nodeplug, namespace: kube-system}]
---
# Access to Secrets and service account tokens is granted per namespace. This ClusterRole grants nothing until a
# RoleBinding refers to it.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: nodeplug-pod-secrets}
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [get]}
  - {apiGroups: [""], resources: [serviceaccounts/token], verbs: [create]}
---
# Add a RoleBinding like this one to each namespace that contains a Secret for a volume, or pods whose CSI driver
# requests service account tokens.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: nodeplug-pod-secrets, namespace: default}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: nodeplug-pod-secrets}
subjects: [{kind: ServiceAccount, name: nodeplug, namespace: kube-system}]

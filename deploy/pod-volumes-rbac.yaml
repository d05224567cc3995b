# What `nodeplug volume mount-pod` and a pod's DRA claims need under the service account of rbac.yaml.
# Prefer the node's own identity, which can read only what its own pods refer to, and needs none of this.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: nodeplug-pod-volumes}
rules:
  - {apiGroups: [""], resources: [pods, persistentvolumeclaims, persistentvolumes], verbs: [get]}
  - {apiGroups: [storage.k8s.io], resources: [csidrivers, volumeattachments], verbs: [get]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: nodeplug-pod-volumes}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: nodeplug-pod-volumes}
subjects: [{kind: ServiceAccount, name: nodeplug, namespace: kube-system}]
---
# Secrets and service account tokens are granted by namespace. This role grants nothing until a RoleBinding names it.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: nodeplug-pod-secrets}
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [get]}
  - {apiGroups: [""], resources: [serviceaccounts/token], verbs: [create]}
---
# Add a binding like this one in each namespace that has a volume's Secret, or pods whose driver requests tokens.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: nodeplug-pod-secrets, namespace: default}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: nodeplug-pod-secrets}
subjects: [{kind: ServiceAccount, name: nodeplug, namespace: kube-system}]

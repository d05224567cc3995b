# What `nodeplug run` needs when it publishes under a service account. A node's own identity needs none of this.
apiVersion: v1
kind: ServiceAccount
metadata: {name: nodeplug, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: nodeplug}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  # It deletes none. But OwnerReferencesPermissionEnforcement asks for that right of whoever changes an owner, as it
  # must when the Node has been made again.
  - {apiGroups: [storage.k8s.io], resources: [csinodes], verbs: [get, list, watch, create, update, delete]}
  - {apiGroups: [storage.k8s.io], resources: [csidrivers], verbs: [list, watch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, deletecollection]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: nodeplug}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: nodeplug}
subjects: [{kind: ServiceAccount, name: nodeplug, namespace: kube-system}]

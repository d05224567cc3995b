# The service account and permissions that `nodeplug run` needs to publish its plugins in the Node and CSINode objects.
# This file is not needed if nodeplug uses the node's own credentials.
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
  # nodeplug never deletes a CSINode. However, the OwnerReferencesPermissionEnforcement admission plugin requires the
  # delete permission to change an owner reference, which nodeplug must do when the Node has been recreated.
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

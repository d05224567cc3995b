# Removes each node's startup taints once its drivers have registered. See docs/taints.md.
apiVersion: v1
kind: ServiceAccount
metadata: {name: nodeplug-untaint, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: nodeplug-untaint}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch, patch]}
  - {apiGroups: [storage.k8s.io], resources: [csinodes], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: nodeplug-untaint}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: nodeplug-untaint}
subjects: [{kind: ServiceAccount, name: nodeplug-untaint, namespace: kube-system}]
---
# Events about a Node are created in the default namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: nodeplug-untaint, namespace: default}
rules:
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: nodeplug-untaint, namespace: default}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: nodeplug-untaint}
subjects: [{kind: ServiceAccount, name: nodeplug-untaint, namespace: kube-system}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: nodeplug-untaint, namespace: kube-system}
spec:
  # While no replica is running, new nodes stay tainted and cannot run pods. The two replicas need no leader election.
  replicas: 2
  selector:
    matchLabels: {app: nodeplug-untaint}
  template:
    metadata:
      labels: {app: nodeplug-untaint}
    spec:
      serviceAccountName: nodeplug-untaint
      priorityClassName: system-cluster-critical
      nodeSelector: {kubernetes.io/os: linux}
      # The pod must be able to start while every node is still tainted, but must be evicted from a node that has
      # failed. The order matters, since the first matching toleration applies. The list does not tolerate every
      # NoSchedule taint, because the pod could then be scheduled to the failed node again.
      tolerations:
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 60}
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 60}
        - {operator: Exists, effect: NoExecute}
        - {key: node-role.kubernetes.io/control-plane, operator: Exists}
        - {key: CriticalAddonsOnly, operator: Exists}
        # If all nodes can have a NoSchedule startup taint at the same time, add a toleration for its key:
        # - {key: csi.example.com/agent-not-ready, operator: Exists}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: nodeplug-untaint}
      containers:
        - name: untaint
          image: localhost/nodeplug:0.1.0
          args:
            - untaint
            - --metrics-address=:9811
            # - --rule=example.com/no-gpu=nvidia.com/gpu
          ports: [{name: metrics, containerPort: 9811}]
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 5
            periodSeconds: 5
          resources:
            requests: {cpu: 10m, memory: 40Mi}
            limits: {memory: 128Mi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}

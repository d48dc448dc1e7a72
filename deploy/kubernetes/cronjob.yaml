# A nightly run. The pipeline file needs a [cluster] section like that of cluster.toml, beside this file: the driver
# then asks the Dask operator for a cluster, with a new TLS key each night, and deletes it at the end.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: distmarkov-nightly
spec:
  schedule: "0 2 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 2  # a second attempt resumes from finished work
      activeDeadlineSeconds: 79200
      ttlSecondsAfterFinished: 3600  # the pod owns its cluster, so this also deletes that of a killed driver
      template:
        metadata:
          labels: {app.kubernetes.io/name: distmarkov}
        spec:
          serviceAccountName: distmarkov-driver
          restartPolicy: Never
          securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
          containers:
            - name: driver
              image: distmarkov:0.1.0
              command: [distmarkov, run, pipeline.toml]
              env:
                - {name: DISTMARKOV_POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
                - {name: DISTMARKOV_POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
              envFrom:
                - secretRef: {name: object-store, optional: true}
              resources:
                requests: {cpu: "1", memory: 4Gi}
                limits: {memory: 4Gi}
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: {drop: [ALL]}
              volumeMounts:
                - {name: study, mountPath: /study}
                - {name: tmp, mountPath: /tmp}
          volumes:
            - {name: study, persistentVolumeClaim: {claimName: study}}
            - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: distmarkov-driver
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: distmarkov-driver
rules:
  - {apiGroups: [kubernetes.dask.org], resources: [daskclusters], verbs: [create, delete]}
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: distmarkov-driver
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: distmarkov-driver}
subjects:
  - {kind: ServiceAccount, name: distmarkov-driver}

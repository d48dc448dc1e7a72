# One run of a study, on a cluster that the Dask operator creates for it and then removes. It needs:
#   the image, in your registry;
#   a ReadWriteMany volume claim "study" with pipeline.toml and the sources;
#   deploy/make-keys keys && kubectl create secret tls distmarkov-tls --cert keys/tls.crt --key keys/tls.key
#   for an object store, its environment variables in a secret "object-store".
apiVersion: kubernetes.dask.org/v1
kind: DaskJob
metadata:
  name: study
  labels: {app.kubernetes.io/name: distmarkov}
spec:
  job:
    spec:
      <<: &pod
        automountServiceAccountToken: false
        securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
        volumes:
          - {name: study, persistentVolumeClaim: {claimName: study}}
          - {name: keys, secret: {secretName: distmarkov-tls, defaultMode: 288}}  # r--r-----
          - {name: tmp, emptyDir: {}}
      restartPolicy: Never
      containers:
        - <<: &container
            image: distmarkov:0.1.0
            resources:
              requests: {cpu: "1", memory: 4Gi}
              limits: {memory: 4Gi}
            securityContext:
              allowPrivilegeEscalation: false
              readOnlyRootFilesystem: true
              capabilities: {drop: [ALL]}
            volumeMounts:
              - {name: study, mountPath: /study}
              - {name: keys, mountPath: /keys, readOnly: true}
              - {name: tmp, mountPath: /tmp}
            envFrom:
              - secretRef: {name: object-store, optional: true}
            env:
              - {name: DASK_SCHEDULER_ADDRESS, value: "tls://study-scheduler:8786"}
              # The scheduler's pod may still be fetching its image.
              - {name: DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT, value: 600s}
              - {name: DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION, value: "True"}
              - {name: DASK_DISTRIBUTED__COMM__TLS__CA_FILE, value: /keys/tls.crt}
              - {name: DASK_DISTRIBUTED__COMM__TLS__SCHEDULER__CERT, value: /keys/tls.crt}
              - {name: DASK_DISTRIBUTED__COMM__TLS__SCHEDULER__KEY, value: /keys/tls.key}
              - {name: DASK_DISTRIBUTED__COMM__TLS__WORKER__CERT, value: /keys/tls.crt}
              - {name: DASK_DISTRIBUTED__COMM__TLS__WORKER__KEY, value: /keys/tls.key}
              - {name: DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT, value: /keys/tls.crt}
              - {name: DASK_DISTRIBUTED__COMM__TLS__CLIENT__KEY, value: /keys/tls.key}
          name: driver
          command: [distmarkov, run, pipeline.toml, --scheduler, "tls://study-scheduler:8786", --workers, "8"]
  cluster:
    spec:
      worker:
        replicas: 8
        spec:
          <<: *pod
          containers:
            - <<: *container
              name: worker
              command: [dask, worker, "tls://study-scheduler:8786", --name, $(DASK_WORKER_NAME)]
              args: [
                --nthreads, "1", --memory-limit, 4GiB, --no-dashboard, --dashboard-address, "127.0.0.1:0",
                --preload, distmarkov.engine.clusters.tls, --preload-nanny, distmarkov.engine.clusters.tls,
              ]
      scheduler:
        spec:
          <<: *pod
          containers:
            - <<: *container
              name: scheduler
              command: [dask, scheduler, --protocol, tls, --port, "8786"]
              args: [--no-dashboard, --dashboard-address, "127.0.0.1:0", --preload, distmarkov.engine.clusters.tls]
              ports: [{name: tcp-comm, containerPort: 8786, protocol: TCP}]
              readinessProbe: {tcpSocket: {port: tcp-comm}, periodSeconds: 5}
        service:
          type: ClusterIP
          selector: {dask.org/cluster-name: study, dask.org/component: scheduler}
          ports:
            - {name: tcp-comm, protocol: TCP, port: 8786, targetPort: tcp-comm}

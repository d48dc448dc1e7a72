# A scheduler, workers and an S3 server on one machine, on an internal network without external access.
#   ./make-keys keys
#   export STUDY=/path/to/study RUN_AS="$(id -u):$(id -g)" S3_SECRET="$(openssl rand -hex 24)"
#   docker compose run --rm study
# The study's directory contains pipeline.toml and its sources. With stores = "s3://studies/NAME" under [output],
# the stores go to the S3 server.
name: distmarkov

x-s3-credentials: &s3-credentials
  AWS_ACCESS_KEY_ID: distmarkov
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?set it to a new password for the S3 server}

x-distmarkov: &distmarkov
  image: distmarkov:0.1.0
  build: {context: .., dockerfile: deploy/Dockerfile}
  user: ${RUN_AS:?set it to your user and group IDs, which own the keys and the study}
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  volumes:
    - ./keys:/keys:ro
    - ${STUDY:?set it to the directory with pipeline.toml}:/study
  environment:
    <<: *s3-credentials
    AWS_ENDPOINT_URL: http://s3:8333
    AWS_EC2_METADATA_DISABLED: "true"
    DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION: "True"
    DASK_DISTRIBUTED__COMM__TLS__CA_FILE: /keys/tls.crt
    DASK_DISTRIBUTED__COMM__TLS__SCHEDULER__CERT: /keys/tls.crt
    DASK_DISTRIBUTED__COMM__TLS__SCHEDULER__KEY: /keys/tls.key
    DASK_DISTRIBUTED__COMM__TLS__WORKER__CERT: /keys/tls.crt
    DASK_DISTRIBUTED__COMM__TLS__WORKER__KEY: /keys/tls.key
    DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT: /keys/tls.crt
    DASK_DISTRIBUTED__COMM__TLS__CLIENT__KEY: /keys/tls.key

services:
  scheduler:
    <<: *distmarkov
    command: >-
      dask scheduler --protocol tls --port 8786 --no-dashboard --dashboard-address 127.0.0.1:0
      --preload distmarkov.engine.clusters.tls

  worker:
    <<: *distmarkov
    command: >-
      dask worker tls://scheduler:8786 --nthreads 1 --memory-limit ${MEMORY:-2GB}
      --no-dashboard --dashboard-address 127.0.0.1:0
      --preload distmarkov.engine.clusters.tls --preload-nanny distmarkov.engine.clusters.tls
    deploy:
      replicas: ${WORKERS:-2}
    depends_on: [scheduler]

  # Its other ports are unauthenticated, so only the S3 port is bound beyond loopback.
  s3:
    image: chrislusf/seaweedfs:4.18
    command: >-
      server -dir=/data -ip=127.0.0.1 -ip.bind=127.0.0.1 -s3 -s3.ip.bind=0.0.0.0 -s3.port.iceberg=0
      -master.telemetry=false -master.peers=none -master.volumeSizeLimitMB=1024 -volume.max=0
    environment: *s3-credentials
    volumes: [objects:/data]

  bucket:
    <<: *distmarkov
    command:
      - python
      - -c
      - |
        import boto3, botocore.config
        s3 = boto3.client("s3", "us-east-1", config=botocore.config.Config(retries={"max_attempts": 10}))
        if "studies" not in [bucket["Name"] for bucket in s3.list_buckets()["Buckets"]]:
            s3.create_bucket(Bucket="studies")
    depends_on: [s3]

  study:
    <<: *distmarkov
    command: distmarkov run pipeline.toml --scheduler tls://scheduler:8786
    depends_on:
      worker: {condition: service_started}
      bucket: {condition: service_completed_successfully}

networks:
  default: {internal: true}

volumes:
  objects: {}

# A small cluster on one machine, with MLflow on PostgreSQL. From the project's root:
#   export POSTGRES_PASSWORD=...   (letters and digits)
#   docker compose -f docker/compose.yaml up --build -d
#   docker compose -f docker/compose.yaml run --rm driver sparkml demo
# The dashboard is then at http://127.0.0.1:5000. Every service sees the volume `work` at /data.
name: sparkml

x-sparkml: &sparkml
  image: sparkml:cpu
  volumes: ["work:/data"]

services:
  master:
    <<: *sparkml
    build: {context: .., dockerfile: docker/Dockerfile, target: cpu}
    command: [master, --host, master]
    ports: ["127.0.0.1:8080:8080"]

  worker:
    <<: *sparkml
    command: [worker, --cores, "2", "spark://master:7077"]
    depends_on: [master]
    deploy: {replicas: 2}

  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: mlflow
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?choose a password for MLflow's database}
    volumes: ["database:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --username, mlflow, --host, 127.0.0.1]
      interval: 3s
      retries: 20

  mlflow:
    <<: *sparkml
    command: [mlflow, server, --host, 0.0.0.0, --artifacts-destination, /data/artifacts, --allowed-hosts, "mlflow:5000,127.0.0.1:5000,localhost:5000"]
    environment:
      MLFLOW_BACKEND_STORE_URI: postgresql+psycopg2://mlflow:${POSTGRES_PASSWORD}@postgres/mlflow
    depends_on:
      postgres: {condition: service_healthy}
    ports: ["127.0.0.1:5000:5000"]

  driver:
    <<: *sparkml
    profiles: [driver]
    environment:
      MASTER: spark://master:7077
      MLFLOW_TRACKING_URI: http://mlflow:5000
    depends_on: [worker, mlflow]

volumes:
  work:
  database:

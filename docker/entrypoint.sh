#!/usr/bin/env bash
# Spark on Kubernetes starts an image with `driver` or `executor`. `master` and `worker` are for a standalone cluster.
set -euo pipefail
role=${1:-}
case "$role" in
driver)
  shift
  exec spark-submit --deploy-mode client --conf "spark.driver.bindAddress=$SPARK_DRIVER_BIND_ADDRESS" \
    --conf "spark.executorEnv.SPARK_DRIVER_POD_IP=$SPARK_DRIVER_BIND_ADDRESS" "$@"
  ;;
executor)
  options=()
  for ((at = 0; ; at++)); do
    name=SPARK_JAVA_OPT_$at
    [ -n "${!name:-}" ] || break
    options+=("${!name}")
  done
  exec java "${options[@]}" "-Xmx$SPARK_EXECUTOR_MEMORY" \
    -cp "${SPARK_CONF_DIR:-$SPARK_HOME/conf}:$SPARK_HOME/jars/*:${SPARK_CLASSPATH:-}:$PWD" \
    org.apache.spark.scheduler.cluster.k8s.KubernetesExecutorBackend \
    --driver-url "$SPARK_DRIVER_URL" --executor-id "$SPARK_EXECUTOR_ID" --cores "$SPARK_EXECUTOR_CORES" \
    --app-id "$SPARK_APPLICATION_ID" --hostname "$SPARK_EXECUTOR_POD_IP" \
    --resourceProfileId "$SPARK_RESOURCE_PROFILE_ID" --podName "$SPARK_EXECUTOR_POD_NAME"
  ;;
master)
  shift
  exec spark-class org.apache.spark.deploy.master.Master "$@"
  ;;
worker)
  shift
  exec spark-class org.apache.spark.deploy.worker.Worker --work-dir "${TMPDIR:-/tmp}/spark-work" "$@"
  ;;
*) exec "$@" ;;
esac

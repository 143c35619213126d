# Build from the top of a checkout: docker build --file deploy/Dockerfile --tag tailrace .
FROM python:3.13-slim AS build
COPY . /src
RUN python -m venv /opt/tailrace
RUN /opt/tailrace/bin/pip install --no-cache-dir --constraint /src/constraints.txt "/src[cluster,http]"
# This compiles the kernels, which are then cached beside the package.
RUN /opt/tailrace/bin/python -P -c "import tailrace.workers.worker, tailrace.broker.kafka.gateway, tailrace.broker.web.server"

FROM python:3.13-slim
COPY --from=build /opt/tailrace /opt/tailrace
RUN install --directory --owner 10001 --group 10001 /data
ENV PATH=/opt/tailrace/bin:/usr/local/bin:/usr/bin:/bin \
    XDG_CACHE_HOME=/tmp/cache \
    TAILRACE_DATA_DIRECTORY=/data \
    TAILRACE_LISTEN=tcp://0.0.0.0:5570 \
    TAILRACE_METRICS_LISTEN=0.0.0.0:9570 \
    TAILRACE_METRICS_INSECURE=true \
    TAILRACE_PIN_WORKERS=false
USER 10001:10001
VOLUME /data
EXPOSE 5570 9570
HEALTHCHECK --start-period=5m CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:9570/readyz')"]
ENTRYPOINT ["tailrace"]
CMD ["serve"]

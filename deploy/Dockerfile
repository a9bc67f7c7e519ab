# From the repository's root: docker build -f deploy/Dockerfile -t stream-nb:0.1.0 .
FROM python:3.14.8-slim-trixie AS base

FROM base AS build
WORKDIR /source
COPY pyproject.toml pins.txt README.md LICENSE ./
COPY stream_nb stream_nb
RUN python -m venv /opt/stream-nb \
    && /opt/stream-nb/bin/pip install --no-cache-dir --constraint pins.txt '.[avro,protobuf]'

FROM base
COPY --from=build /opt/stream-nb /opt/stream-nb
# numba keeps a cache for each model of CPU. The generic one serves wherever the image runs.
ENV PATH=/opt/stream-nb/bin:$PATH \
    NUMBA_CACHE_DIR=/var/cache/stream-nb \
    NUMBA_CPU_NAME=generic \
    PYTHONUNBUFFERED=1
RUN useradd --uid 10001 --user-group --no-create-home stream-nb \
    && install -d -o 10001 -g 10001 /var/cache/stream-nb
USER 10001:10001
RUN python -m stream_nb.worker.warm
EXPOSE 9464 8464 8465
ENTRYPOINT ["stream-nb"]
CMD ["run", "--listen", "0.0.0.0:9464"]

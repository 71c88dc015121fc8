# docker build -t sglang-drama3 .
# docker run --gpus all --shm-size 8g --stop-timeout 70 -p 127.0.0.1:8000:8000 \
#   -e HF_TOKEN -v drama3:/data sglang-drama3

# Triton builds its launchers with a C compiler when it first runs, and FlashInfer needs nvcc.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04

# Ubuntu's archive drops the versions that it replaces, so a pin would soon break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates libnuma1 python3 python3-dev \
    && rm -rf /var/lib/apt/lists/*

COPY --from=ghcr.io/astral-sh/uv:0.9.9 /uv /usr/local/bin/uv
ENV UV_PROJECT_ENVIRONMENT=/opt/venv UV_LINK_MODE=copy UV_PYTHON_DOWNLOADS=never UV_HTTP_TIMEOUT=600

# The 12 GB of dependencies get a layer of their own, which a change of the code leaves alone.
WORKDIR /src
COPY pyproject.toml ./
RUN --mount=type=cache,target=/root/.cache/uv uv sync --no-dev --no-install-project
COPY . ./
RUN --mount=type=cache,target=/root/.cache/uv uv sync --no-dev --no-editable

# Weights, compiled kernels, tuned tiles and uploaded voices all lie under the home folder.
RUN useradd --uid 10001 --create-home --home-dir /data drama3
USER 10001
ENV HOME=/data PATH=/opt/venv/bin:$PATH
WORKDIR /data
VOLUME /data

EXPOSE 8000
# The first start downloads 42 GB.
HEALTHCHECK --start-period=60m CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["sglang-drama3"]
CMD ["serve", "--host", "0.0.0.0"]

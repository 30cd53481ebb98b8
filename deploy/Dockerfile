# From the repository's root:
#   docker build -f deploy/Dockerfile --target cpu -t outlast:cpu .
#   docker build -f deploy/Dockerfile --target cuda -t outlast:cuda .

FROM debian:bookworm-slim AS python
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ca-certificates python3 python3-venv \
 && rm -rf /var/lib/apt/lists/*

FROM python AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++ python3-dev
COPY pyproject.toml CMakeLists.txt README.md LICENSE /source/
COPY csrc /source/csrc
COPY src /source/src
# Extras to install, such as data,ray.
ARG EXTRAS=data
RUN python3 -m venv /opt/outlast \
 && /opt/outlast/bin/pip install --no-cache-dir "/source[$EXTRAS]" \
 && ln -s lib/python3.11/site-packages/outlast/compat /opt/outlast/compat

FROM python AS server
COPY --from=build /opt/outlast /opt/outlast
# `vllm serve` and `python3 -m vllm...` also work, for manifests that replace the entry point.
ENV PATH=/opt/outlast/bin:/opt/outlast/compat/bin:$PATH \
    PYTHONPATH=/opt/outlast/compat/site \
    OUTLAST_PYTHON=/opt/outlast/bin/python
# Any uid can run it: libraries ask for the user's name and home, and all that lasts is written under /cache.
ENV USER=outlast HOME=/cache HF_HOME=/cache/huggingface
RUN install --directory --mode 1777 /cache
VOLUME /cache
USER 10001
EXPOSE 8000
ENTRYPOINT ["outlast", "serve", "--host", "0.0.0.0"]

FROM server AS cuda
USER 0
# PyTorch's wheels bring CUDA. Triton compiles its launcher when it first runs.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends gcc libc6-dev python3-dev \
 && rm -rf /var/lib/apt/lists/* \
 && HOME=/root pip install --no-cache-dir "torch>=2.11" "triton>=3.6"
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001

FROM server AS cpu

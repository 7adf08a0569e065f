# An image of any stack that `envbuilder list` shows. Written by scripts/dockerfile.py. From the top of the repository:
#
#     docker build -f Dockerfiles/Dockerfile --build-arg STACK=ID .
#
# Before Docker 23, set DOCKER_BUILDKIT=1. `--target base` stops at the CUDA base. Such a build runs no checks:
# `envbuilder certify docker://IMAGE` does. A site's settings are optional secrets, and reach no layer:
#     --secret id=ca,src=BUNDLE.pem   --secret id=netrc,src=FILE   --secret id=site,src=FILE
# The last has NAME=value lines: ENVBUILDER_PYPI_INDEX, ENVBUILDER_CONDA_MIRROR, ENVBUILDER_PYTORCH_INDEX, https_proxy.
ARG BASE=debian:12-slim

FROM ${BASE} AS tools
USER root
COPY templates/image/tools.sh /run/tools/
RUN --mount=type=secret,id=site --mount=type=secret,id=ca --mount=type=secret,id=netrc \
    sed -i 's/\r$//' /run/tools/tools.sh && sh /run/tools/tools.sh

# Each step gets only its own part of the lock, so that a change to another part leaves its layer as it is.
FROM tools AS plan
COPY pyproject.toml README.md LICENSE /source/
COPY envbuilder /source/envbuilder
COPY matrices /source/matrices
COPY templates /source/templates
RUN --mount=type=secret,id=site --mount=type=secret,id=ca --mount=type=secret,id=netrc \
    sh /run/tools/tools.sh /run/tools/python -m pip install --quiet --no-compile --target /locker /source
ARG STACK
RUN --mount=type=secret,id=site --mount=type=secret,id=ca --mount=type=secret,id=netrc \
    PYTHONPATH=/locker sh /run/tools/tools.sh /run/tools/python -m envbuilder lock --out /folder \
    --id "${STACK:?name one with --build-arg STACK=ID}"
RUN /run/tools/python -B /folder/image-recipe/inside image plan

FROM tools AS toolchain
RUN --mount=from=tools,source=/run/tools,target=/run/tools --mount=from=plan,source=/plan/toolchain,target=/run/step \
    --mount=type=secret,id=site --mount=type=secret,id=ca --mount=type=secret,id=netrc \
    sh /run/tools/tools.sh /run/tools/python /run/step/inside image toolchain

# The CUDA base: the OS, Python and the toolchain.
FROM ${BASE} AS base
USER root
COPY --from=toolchain /opt/envbuilder /opt/envbuilder
ENV ENVBUILDER_PREFIX="/opt/envbuilder" \
    PATH="/opt/envbuilder/bin:/usr/local/nvidia/bin:$PATH" \
    CUDA_HOME="/opt/envbuilder/cuda" \
    CUDA_PATH="/opt/envbuilder/cuda" \
    CUDACXX="/opt/envbuilder/cuda/bin/nvcc" \
    CC="/opt/envbuilder/bin/gcc" \
    CXX="/opt/envbuilder/bin/g++" \
    CPATH="/opt/envbuilder/cuda/include:/opt/envbuilder/include" \
    LIBRARY_PATH="/opt/envbuilder/cuda/lib64:/opt/envbuilder/lib:/opt/envbuilder/cuda/lib64/stubs" \
    PYTHONNOUSERSITE="1" \
    LD_LIBRARY_PATH="/usr/local/nvidia/lib:/usr/local/nvidia/lib64:/opt/envbuilder/rdma/lib" \
    NVIDIA_VISIBLE_DEVICES="all" \
    NVIDIA_DRIVER_CAPABILITIES="compute,utility" \
    NVIDIA_REQUIRE_CUDA=""
# Somewhere to write, and to load JIT-compiled code from, when the root is read-only.
VOLUME /tmp
ENTRYPOINT []
CMD ["python"]
LABEL org.opencontainers.image.title="envbuilder CUDA base"

FROM base AS torch
RUN --mount=from=tools,source=/run/tools,target=/run/tools --mount=from=plan,source=/plan/nvidia,target=/run/step \
    --mount=type=secret,id=site --mount=type=secret,id=ca --mount=type=secret,id=netrc \
    sh /run/tools/tools.sh /opt/envbuilder/bin/python /run/step/inside image nvidia
RUN --mount=from=tools,source=/run/tools,target=/run/tools --mount=from=plan,source=/plan/torch,target=/run/step \
    --mount=type=secret,id=site --mount=type=secret,id=ca --mount=type=secret,id=netrc \
    sh /run/tools/tools.sh /opt/envbuilder/bin/python /run/step/inside image torch

FROM torch AS compile-ops
RUN --mount=from=tools,source=/run/tools,target=/run/tools --mount=from=plan,source=/plan/compile-ops,target=/run/step \
    --mount=type=secret,id=site --mount=type=secret,id=ca --mount=type=secret,id=netrc \
    sh /run/tools/tools.sh /opt/envbuilder/bin/python /run/step/inside image compile-ops

FROM scratch AS built-ops
COPY --from=compile-ops /run/built /

FROM torch AS ops
RUN --mount=from=tools,source=/run/tools,target=/run/tools --mount=from=plan,source=/plan/ops,target=/run/step \
    --mount=from=compile-ops,source=/run/built,target=/run/built \
    --mount=type=secret,id=site --mount=type=secret,id=ca --mount=type=secret,id=netrc \
    sh /run/tools/tools.sh /opt/envbuilder/bin/python /run/step/inside image ops

FROM ops AS compile-extras
RUN --mount=from=tools,source=/run/tools,target=/run/tools --mount=from=plan,source=/plan/compile-extras,target=/run/step \
    --mount=type=cache,id=envbuilder-objects,target=/run/objects,sharing=locked \
    --mount=type=secret,id=site --mount=type=secret,id=ca --mount=type=secret,id=netrc \
    sh /run/tools/tools.sh /opt/envbuilder/bin/python /run/step/inside image compile-extras

FROM scratch AS built-extras
COPY --from=compile-extras /run/built /

# The last layer: the extras, the small packages whose versions an extra can move, and the lock.
FROM ops AS stack
RUN --mount=from=tools,source=/run/tools,target=/run/tools --mount=from=plan,source=/plan/extras,target=/run/step \
    --mount=from=compile-extras,source=/run/built,target=/run/built \
    --mount=type=secret,id=site --mount=type=secret,id=ca --mount=type=secret,id=netrc \
    sh /run/tools/tools.sh /opt/envbuilder/bin/python /run/step/inside image extras
ARG BASE
ARG STACK
LABEL org.opencontainers.image.title="envbuilder stack" \
    org.opencontainers.image.version="${STACK}" \
    envbuilder.stack="${STACK}" \
    org.opencontainers.image.base.name="${BASE}"

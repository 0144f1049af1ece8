# The README's steps, as an image that serves a model. docs/server.md says how to run it.

FROM nvidia/cuda:12.8.1-devel-ubuntu24.04 AS build
RUN apt-get update && apt-get install -y --no-install-recommends \
    g++ python3-dev python3-venv libfmt-dev nlohmann-json3-dev libhwy-dev ca-certificates
COPY . /src
RUN python3 -m venv /opt/headrace && HEADRACE_CUDA=ON /opt/headrace/bin/pip install --no-cache-dir /src

# The package carries its own libraries, so it needs only Python and the host's driver.
FROM nvidia/cuda:12.8.1-base-ubuntu24.04
RUN apt-get update && apt-get install -y --no-install-recommends python3 ca-certificates \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/headrace /opt/headrace

# Downloaded models and compiled programs go to /cache.
RUN useradd --create-home headrace && install -d -o headrace -g headrace /cache
USER headrace
ENV PATH=/opt/headrace/bin:$PATH HF_HOME=/cache/huggingface HEADRACE_CACHE=/cache/headrace

EXPOSE 8000
ENTRYPOINT ["headrace", "serve", "--host", "0.0.0.0"]

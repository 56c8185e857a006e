# From the repository's root: docker build -f docker/Dockerfile -t shardtrain .

# Any Debian or Ubuntu image whose python3 is 3.11 or newer. torch's wheels bring their own CUDA libraries and NCCL.
ARG BASE=docker.io/nvidia/cuda:13.0.0-base-ubuntu24.04
FROM ${BASE}

# --compile needs the compiler and Python's headers at run time. Without the verbs libraries, NCCL passes over
# InfiniBand and uses TCP, in silence.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates g++ ibverbs-providers libibverbs1 python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1

# Pass your own id, so that files written to mounted folders are yours. Ubuntu's images already use 1000.
ARG UID=1000
RUN useradd --non-unique --uid "${UID}" --create-home --no-log-init trainer \
    && install --directory --owner "${UID}" /workspace /home/trainer/.cache

# Largest first: a change to the source rebuilds only the last layer, and a new dependency does not fetch torch again.
# TORCH is what `pip install` is given, so it may name an index or a wheel.
ARG TORCH=torch==2.14.1
RUN pip install --no-cache-dir ${TORCH}

# The extras of pyproject.toml, separated by commas.
ARG EXTRAS=datasets
COPY pyproject.toml constraints.txt /opt/shardtrain/
RUN python -c 'import sys, tomllib; project = tomllib.load(open("/opt/shardtrain/pyproject.toml", "rb"))["project"]; \
extras = [project["optional-dependencies"][name] for name in sys.argv[1].replace(",", " ").split()]; \
print(*sum(extras, project["dependencies"]), sep="\n")' "${EXTRAS}" >/tmp/requirements.txt \
    && grep -v '^torch==' /opt/shardtrain/constraints.txt >/tmp/constraints.txt \
    && pip install --no-cache-dir --constraint /tmp/constraints.txt --requirement /tmp/requirements.txt \
    && rm /tmp/constraints.txt /tmp/requirements.txt

COPY . /opt/shardtrain/
RUN pip install --no-cache-dir --no-deps /opt/shardtrain && rm -rf /opt/shardtrain/build

USER trainer
WORKDIR /workspace
CMD ["shardtrain", "--help"]

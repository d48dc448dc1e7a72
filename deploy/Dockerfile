# From the repository's root: docker build --file deploy/Dockerfile --tag distmarkov:0.1.0 .
FROM python:3.14-slim

COPY pyproject.toml README.md LICENSE deploy/constraints.txt /source/
COPY distmarkov /source/distmarkov
RUN pip install --no-cache-dir --constraint /source/constraints.txt "/source[kubernetes]" \
    && useradd --uid 10001 --no-create-home --home-dir /tmp distmarkov

# Caches go to /tmp, so the image also runs with a read-only root and under any other user ID.
ENV HOME=/tmp USER=distmarkov NUMBA_CACHE_DIR=/tmp/numba PYTHONUNBUFFERED=1
USER 10001
WORKDIR /study
CMD ["distmarkov", "run", "pipeline.toml"]

# docker build -f simulations/cluster/Dockerfile -t YOUR_REGISTRY/fedrobust .
FROM python:3.11
COPY pyproject.toml README.md LICENSE /source/
COPY fedrobust /source/fedrobust
RUN pip install --no-cache-dir '/source[cluster]' && useradd --create-home --uid 1000 ray
COPY simulations/emnist.py /app/
USER ray

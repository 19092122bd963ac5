# From the repository's root: docker build -f deploy/Dockerfile -t eragate .
FROM python:3.13-slim AS build
ARG EXTRAS=redis
COPY pyproject.toml README.md LICENSE /source/
COPY gateway /source/gateway
RUN python -m venv --without-pip /opt/eragate \
 && pip --python /opt/eragate/bin/python install --no-cache-dir "/source[${EXTRAS}]"

FROM python:3.13-slim
COPY --from=build /opt/eragate /opt/eragate
ENV PATH=/opt/eragate/bin:$PATH
USER 65532:65532
EXPOSE 8080 9464
ENTRYPOINT ["eragate"]
CMD ["serve", "--config", "/etc/eragate/gateway.yaml", "--host", "0.0.0.0"]

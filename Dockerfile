FROM python:3.14-slim

WORKDIR /src
COPY . .
# The kernels are compiled into the image, where any UID can load them from a read-only root.
ENV NUMBA_CACHE_DIR=/var/cache/numba
RUN pip install --no-cache-dir --constraint constraints.txt . \
    && useradd --create-home --key HOME_MODE=0755 --uid 10001 freshrec \
    && python -I -c "from recommender.api.warm_up import warm_up_kernels; warm_up_kernels('blend', 'paper')" \
    && chmod -R a+rX "$NUMBA_CACHE_DIR"

USER 10001
WORKDIR /home/freshrec

HEALTHCHECK --interval=15s --timeout=10s --start-period=60s CMD ["freshrec", "health"]
ENTRYPOINT ["freshrec"]
CMD ["worker"]

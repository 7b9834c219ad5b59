# The same image that `cargo xtask dist` writes without Docker, for the builder's architecture.
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
# Naming the target keeps the flag from the build's own macros, which cannot be static.
RUN RUSTFLAGS=-Ctarget-feature=+crt-static \
    cargo install --locked --path tracer --target "$(uname -m)-unknown-linux-gnu" --root /out

FROM busybox:1.37
COPY --from=build /out/bin/ /bin/
COPY LICENSE /licenses/nettrace
ENTRYPOINT ["nettrace"]

# shellcheck shell=bash
# report: https://github.com/gliderlabs/docker-alpine/issues/8
# truth: The servers of an inherited search domain answer unknown names with an empty NOERROR, at which musl stops searching, so an Alpine pod resolves no outside name; removing that search domain mended it.
# ask: http://shop.example --from pod/app-0
# answer: dns-misconfigured
# says: musl

setup() {
    local files=$DIR/pod-app-0
    musl-gcc "$FIELD/../src/lab/resolve.c" -o "$files/resolve"
    kill -KILL "$(cat "$files/pid")"
    start app pod-app-0 unshare --mount sh -ec \
        "mount --bind $files/resolv.conf /etc/resolv.conf; mount --bind $files/etc-hosts /etc/hosts; exec $files/resolve"
    cp "$DIR/own-app.pid" "$files/pid"
    sleep 1
}

client() {
    local found
    found=$(in_pod app-0 "$DIR/pod-app-0/resolve" shop.example)
    on pod-app-0 "${FETCH[@]}" "http://${found%% *}/"
}

fault() { search corp.example; }
mend() { search ''; }

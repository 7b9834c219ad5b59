# shellcheck shell=bash
# truth: One page's cookie has outgrown nginx's buffer for response headers.
# ask: request http://10.10.0.240/login?ticket=hunter2 --from here
# answer: http-error
# says: upstream sent too big header
# says: /login?SECRET
# says: another path works
# says: ConfigMap ingress-nginx-controller has `proxy-buffer-size: 4k`
# never says: hunter2
# pod: nginx-0 nuc1 nginx

# nginx, as ingress-nginx runs it, with a buffer of this size for a response's headers.
controller() {
    cat >"$DIR/own-nginx.conf" <<EOF
daemon off; master_process off; pid $DIR/own-nginx.run; error_log stderr; events {}
http {
    access_log off;
    client_body_temp_path $DIR/own-temp; proxy_temp_path $DIR/own-temp; fastcgi_temp_path $DIR/own-temp;
    uwsgi_temp_path $DIR/own-temp; scgi_temp_path $DIR/own-temp;
    server { listen 8000; location / { proxy_pass http://10.5.124.202:8082; proxy_buffer_size $1; proxy_buffers 8 $1; } }
}
EOF
    start nginx-0 pod-nginx-0 "${PACKAGES:?cargo xtask test unpacks nginx}/usr/sbin/nginx" -e stderr -c "$DIR/own-nginx.conf"
}

setup() {
    kill "${PID_jira_0:?}"
    start jira pod-jira-0 python3 -c '
import http.server, os, sys
class Pages(http.server.BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(200)
        if self.path.startswith("/login") and os.path.exists(sys.argv[1]):
            self.send_header("Set-Cookie", "session=" + "x" * 6000)
        self.send_header("Content-Length", "0")
        self.end_headers()
    do_HEAD = do_GET
http.server.ThreadingHTTPServer(("", 8082), Pages).serve_forever()' "$DIR/own-large"
    kubectl -n wittlesouth create configmap ingress-nginx-controller --from-literal proxy-buffer-size=4k --from-literal auth-snippet=hunter2
    redeclare nginx-0 '.spec.containers[0].args = ["--configmap=wittlesouth/ingress-nginx-controller"]'
    kubectl -n wittlesouth label pod nginx-0 app.kubernetes.io/name=ingress-nginx
    kubectl -n wittlesouth expose pod nginx-0 --name edge --type LoadBalancer --port 80 --target-port 8000
    route / jira
    for object in svc/edge ingress/console; do
        kubectl -n wittlesouth patch $object --subresource status --type merge \
            -p '{"status": {"loadBalancer": {"ingress": [{"ip": "10.10.0.240"}]}}}'
    done
    on nuc1 ip addr add 10.10.0.240/32 dev eth0
    controller 4k
    serve_logs nuc1
}

client() { on client "${FETCH[@]}" http://10.10.0.240/login; }
fault() { touch "$DIR/own-large"; }
mend() {
    stop nginx-0
    sleep 0.2
    controller 16k
}

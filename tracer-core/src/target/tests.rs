use super::*;

/// As the command line does for a target that comes without its command.
fn read(text: &str) -> Result<Target> {
    match Target::command_for(text) {
        Some("svc") => Target::service(text, None),
        Some("pod") => Target::pod(text, None),
        Some("node") => Target::node(text),
        Some(_) => Target::address(text),
        None => bail!("no command"),
    }
}

#[test]
fn a_service_is_the_same_however_it_is_spelt() {
    for text in [
        "ws/jira:8082",
        " WS/Jira:8082\r\n",
        "svc/ws/jira:8082",
        "jira.ws.svc:8082/",
        "jira.ws.svc.cluster.local.:8082",
        "jira-0.jira.ws.svc.cluster.local:8082",
        "http://admin:secret@jira.ws.svc.cluster.local:8082/a?b",
        "https://10.0.0.1:6443/api/v1/namespaces/ws/services/http:jira:8082/proxy/login",
    ] {
        assert_eq!(Target::service(text, None).unwrap().to_string(), "svc ws/jira:8082", "{text}");
        assert_eq!(read(text).unwrap().to_string(), "svc ws/jira:8082", "{text}");
    }
    assert_eq!(Target::service("jira.ws:8082", None).unwrap().to_string(), "svc ws/jira:8082");
    assert_eq!(Target::service("service/dns:53/UDP", Some("ks")).unwrap().to_string(), "svc ks/dns:53/udp");
}

#[test]
fn the_shape_of_a_target_tells_its_command() {
    let cases = [
        ("[FD00::1]:443", "addr '[fd00::1]:443'"),
        ("https://db.example/x", "addr db.example:443"),
        ("api.eu.svc.example.com:443", "addr api.eu.svc.example.com:443"),
        ("udp://10.0.0.1:53", "addr 10.0.0.1:53/udp"),
        ("10.96.0.1", "svc 10.96.0.1"),
        ("10.96.0.1:https", "svc 10.96.0.1:https"),
        ("fd00::1", "svc [fd00::1]"),
        ("po/jira-0", "pod jira-0"),
        ("Node/NUC1", "node nuc1"),
    ];
    for (text, expected) in cases {
        assert_eq!(read(text).unwrap().to_string(), expected);
    }
    assert_eq!(Target::command_for("doctr"), None);
}

#[test]
fn mistakes_are_named() {
    let cases = [
        (Target::address("db.example"), "needs a port"),
        (Target::address("10.0.0.1:70000"), "1 to 65535"),
        (Target::address("10.0.0.1:9/sctp"), "only tcp and udp"),
        (Target::address("a b:80"), "not a host name"),
        (Target::address(&"a".repeat(4097)), "at most 4096"),
        (Target::service("a/jira", Some("b")), "-n says b"),
        (Target::pod("10.5.0.1:443", None), "nettrace addr"),
        (Target::service("jira,other", None), "not a Kubernetes name"),
    ];
    for (result, expected) in cases {
        let message = result.unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn a_name_to_resolve_is_the_same_however_it_is_pasted() {
    for text in ["db.prod", " DB.Prod\n", "db.prod:5432", "postgres://user:secret@db.prod:5432/shop"] {
        assert_eq!(Target::dns(text).unwrap().to_string(), "dns db.prod", "{text}");
    }
    assert_eq!(Target::dns("_pg._tcp.db.:srv").unwrap().to_string(), "dns _pg._tcp.db.:SRV");
    assert_eq!(Target::dns("10.96.0.1").unwrap().to_string(), "dns 1.0.96.10.in-addr.arpa.:PTR");
    for (text, expected) in
        [("db:axfr", "not a record type"), ("prod/db", "is db.prod"), ("a..b", "not a host name")]
    {
        let message = Target::dns(text).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn with_a_pod_to_call_from_a_name_means_what_it_means_to_that_pod() {
    let pod: [Origin; 1] = ["Deployment.apps/shop/app".parse().unwrap()];
    assert_eq!(pod[0].to_string(), "deploy/shop/app");
    let cases = [
        (Call::service("db", None, &pod), "svc db", Some("db")),
        (Call::service("db", None, &[]), "svc db", None),
        (Call::service("db", Some("prod"), &pod), "svc prod/db", None),
        (Call::service("prod/db", None, &pod), "svc prod/db", None),
        (Call::service("svc/db", None, &pod), "svc db", None),
        (Call::address("db.prod.svc:80", &[]), "svc prod/db:80", Some("db.prod.svc")),
        (Call::address("db.prod.svc:80", &pod), "addr db.prod.svc:80", None),
        (
            Call::address("https://db.prod.svc.cluster.local./", &pod),
            "addr db.prod.svc.cluster.local.:443",
            None,
        ),
    ];
    for (call, target, name) in cases {
        let call = call.unwrap();
        assert_eq!(
            (call.target.to_string().as_str(), call.name.as_ref().map(|each| each.name.as_str())),
            (target, name)
        );
    }
}

#[test]
fn a_clients_own_form_is_taken_as_that_client_takes_it() {
    for (text, expected) in [
        ("\"https://shop.example/a\",", "shop.example:443"),
        ("<http://shop.example>", "shop.example:80"),
        ("bücher.example:80", "xn--bcher-kva.example:80"),
        ("https://faß.example/", "xn--fa-hia.example:443"),
        ("ann:x@shop.example:80", "shop.example:80"),
        ("shop.example:81/a?t=x", "shop.example:81"),
        ("postgres://db/shop", "db:5432"),
        ("postgres://10.0.0.1/shop", "10.0.0.1:5432"),
        ("postgres:///shop?host=db&port=6432&password=p@ss", "db:6432"),
        ("DATABASE_URL='postgresql+psycopg2://app:x@db/shop'", "db:5432"),
        ("redis://:x@cache/0", "cache:6379"),
        ("amqps://broker", "broker:5671"),
        ("git+ssh://git@code.example/a.git", "code.example:22"),
        ("jdbc:mysql://db/shop?user=app&password=x", "db:3306"),
        ("jdbc:sqlserver://db;port=1444;password=p@s/s", "db:1444"),
        ("jdbc:oracle:thin:app/x@//db/shop", "db:1521"),
        ("jdbc:oracle:thin:@db:1522:SHOP", "db:1522"),
        ("app:x/y@tcp(db:3307)/shop?tls=true", "db:3307"),
        ("dns:///payments:80", "payments:80"),
        ("dns:///payments", "payments:443"),
        ("dns:payments:80", "payments:80"),
        ("passthrough:///payments:80", "payments:80"),
        ("ipv4:10.0.0.1:50051", "10.0.0.1:50051"),
        ("dns:53/udp", "dns:53/udp"),
    ] {
        assert_eq!(read(text).unwrap().to_string(), format!("addr {expected}"), "{text}");
    }
    assert_eq!(read("postgres://db.prod.svc/shop").unwrap().to_string(), "svc prod/db:5432");
}

#[test]
fn a_form_that_names_no_one_place_is_refused_with_the_reason() {
    for (text, expected) in [
        ("thrift://db/shop", "no default port"),
        ("thrift://10.0.0.1", "no default port"),
        ("mongodb://a:1,b:2/shop", "several hosts"),
        ("mongodb+srv://cluster.example", "SRV records"),
        ("unix:///run/app.sock", "own machine"),
        ("xds:///payments", "control plane"),
        ("dns://10.0.0.2/payments:80", "own DNS server"),
        ("host=db password=x", "connection string"),
        ("http://ann:12/x@shop.example/", "%2F"),
    ] {
        let message = read(text).unwrap_err().to_string();
        assert!(message.contains(expected), "{text}: {message}");
    }
}

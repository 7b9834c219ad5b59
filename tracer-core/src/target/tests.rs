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
        (Target::address("a b:80"), "no host name"),
        (Target::address(&"a".repeat(4097)), "at most 4096"),
        (Target::service("a/jira", Some("b")), "-n says b"),
        (Target::pod("10.5.0.1:443", None), "nettrace addr"),
        (Target::service("jira,metadata.namespace=x", None), "not a Kubernetes name"),
    ];
    for (result, expected) in cases {
        let message = result.unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

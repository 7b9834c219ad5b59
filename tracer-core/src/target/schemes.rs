//! The ports that clients call when a URL names none.

const DEFAULT_PORTS: &[(&[&str], u16)] = &[
    (&["ftp"], 21),
    (&["ssh", "sftp", "scp"], 22),
    (&["telnet"], 23),
    (&["smtp"], 25),
    (&["http", "ws"], 80),
    (&["pop3"], 110),
    (&["imap"], 143),
    (&["ldap"], 389),
    (&["https", "wss", "grpcs"], 443),
    (&["smb"], 445),
    (&["smtps"], 465),
    (&["rtsp"], 554),
    (&["ldaps"], 636),
    (&["rsync"], 873),
    (&["ftps"], 990),
    (&["imaps"], 993),
    (&["pop3s"], 995),
    (&["socks4", "socks4a", "socks5", "socks5h"], 1080),
    (&["sqlserver", "mssql"], 1433),
    (&["oracle"], 1521),
    (&["mqtt"], 1883),
    (&["rtmp"], 1935),
    (&["nfs"], 2049),
    (&["mysql", "mariadb"], 3306),
    (&["nats"], 4222),
    (&["postgres", "postgresql"], 5432),
    (&["amqps"], 5671),
    (&["amqp"], 5672),
    (&["redis", "rediss", "valkey", "valkeys"], 6379),
    (&["pulsar"], 6650),
    (&["pulsar+ssl"], 6651),
    (&["bolt", "neo4j"], 7687),
    (&["mqtts"], 8883),
    (&["cassandra"], 9042),
    (&["kafka"], 9092),
    (&["git"], 9418),
    (&["memcached"], 11211),
    (&["redis+sentinel", "rediss+sentinel", "redis-sentinel"], 26379),
    (&["mongodb"], 27017),
];

/// The part after a `+` is either a transport with a port of its own, as in `git+ssh`, or a driver, as in
/// `postgresql+psycopg2`.
pub fn default_port(scheme: &str) -> Option<u16> {
    let port_of =
        |name: &str| DEFAULT_PORTS.iter().find(|(names, _)| names.contains(&name)).map(|(_, port)| *port);
    port_of(scheme).or_else(|| scheme.rsplit('+').find_map(port_of))
}

pub fn is_web(scheme: &str) -> bool {
    matches!(scheme, "http" | "https")
}

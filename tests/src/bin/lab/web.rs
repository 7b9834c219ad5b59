//! HTTP servers that misbehave, one that speaks TLS, and a transparent proxy that marks its sockets.

use std::{
    io::{self, BufRead as _, BufReader, Read, Write},
    net::{Shutdown, SocketAddr, TcpStream},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context as _, Result};
use clap::{Args, ValueEnum};
use rustls::{
    ServerConfig, ServerConnection, StreamOwned,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject as _},
};
use serde_json::{Value, json};
use socket2::{Domain, SockRef, Socket, Type};

use crate::serve::listen;

const MARK: u32 = 0x539;

#[derive(Args)]
pub struct WebServers {
    /// Answer each request as --answer says
    #[arg(long)]
    http: Option<SocketAddr>,
    #[arg(long, default_value = "page")]
    answer: Answer,
    /// The same over TLS. A POST gets an admission review's answer
    #[arg(long, requires = "certificate")]
    tls: Option<SocketAddr>,
    /// The path before `.crt` and `.key`
    #[arg(long)]
    certificate: Option<String>,
    /// Carry redirected connections on to where they were going
    #[arg(long)]
    marking_proxy: Vec<SocketAddr>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Answer {
    /// It repeats the request, in a header and in the body
    Page,
    Unavailable,
    Hang,
    /// As fast as it can, for ever
    Flood,
    /// A line now and then, for ever
    Trickle,
    Redirect,
    /// Ten megabytes of a stated length, at 100 kB/s
    Download,
    /// A little of a stated length, and then nothing
    Stall,
    /// With 120 headers, a folded one, and one with a space in its name
    OddHeaders,
    /// 401 without an Authorization header
    Guarded,
}

impl WebServers {
    /// They run on threads of their own.
    pub fn start(&self) -> Result<()> {
        let answer = self.answer;
        if let Some(address) = self.http {
            accept(listen(address, 128)?, move |stream| respond(stream, answer));
        }
        if let Some((address, path)) = self.tls.zip(self.certificate.as_ref()) {
            let chain = vec![CertificateDer::from_pem_file(format!("{path}.crt"))?];
            let key = PrivateKeyDer::from_pem_file(format!("{path}.key"))?;
            #[expect(deprecated, reason = "ring is the only provider")]
            let config =
                Arc::new(ServerConfig::builder().with_no_client_auth().with_single_cert(chain, key)?);
            accept(listen(address, 128)?, move |stream| {
                let mut secured = StreamOwned::new(ServerConnection::new(config.clone())?, stream);
                respond(&mut secured, answer)?;
                secured.conn.send_close_notify();
                Ok(secured.flush()?)
            });
        }
        for &address in &self.marking_proxy {
            let listener = listen(address, 128)?;
            listener.set_mark(MARK)?;
            accept(listener, relay);
        }
        Ok(())
    }
}

fn accept(listener: Socket, handle: impl Fn(TcpStream) -> Result<()> + Clone + Send + 'static) {
    std::thread::spawn(move || {
        while let Ok((stream, _)) = listener.accept() {
            println!("took a connection");
            let handle = handle.clone();
            std::thread::spawn(move || handle(stream.into()));
        }
    });
}

fn respond(mut stream: impl Read + Write, answer: Answer) -> Result<()> {
    let mut reader = BufReader::new(&mut stream);
    let head: Vec<String> =
        reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let request = head.join("; ");
    println!("{request}");
    let length =
        head.iter().find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
    let review: Option<Value> =
        length.map(|length| serde_json::from_reader(reader.take(length))).transpose()?;
    let mut reply = |status: &str, body: &str| {
        let body = if request.starts_with("HEAD") { "" } else { body };
        let headers = format!(
            "Connection: close\r\nContent-Type: application/json\r\nContent-Length: {}\r\nSet-Cookie: \
             {request}",
            body.len()
        );
        Ok(stream.write_all(format!("HTTP/1.1 {status}\r\n{headers}\r\n\r\n{body}").as_bytes())?)
    };
    match (answer, review) {
        (_, Some(review)) => {
            let response = json!({"uid": review["request"]["uid"], "allowed": true, "warnings": ["hello from the webhook"]});
            reply(
                "200 OK",
                &json!({"apiVersion": review["apiVersion"], "kind": "AdmissionReview", "response": response})
                    .to_string(),
            )
        }
        (Answer::Guarded, _) if !request.to_lowercase().contains("authorization:") => {
            reply("401 Unauthorized", "")
        }
        (Answer::OddHeaders, _) => {
            reply(&format!("200 OK{}\r\nFolded: a\r\n b\r\nOdd name: c", "\r\nX-Many: a".repeat(120)), "")
        }
        (Answer::Download | Answer::Stall, _) => {
            stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 10000000\r\n\r\n")?;
            for _ in 0..if matches!(answer, Answer::Stall) { 1 } else { 1000 } {
                stream.write_all(&[b'.'; 10_000])?;
                std::thread::sleep(Duration::from_millis(100));
            }
            Ok(io::copy(&mut stream, &mut io::sink()).map(drop)?)
        }
        (Answer::Page | Answer::Guarded, _) => reply("200 OK", &format!("{request}\n{}", ".".repeat(8000))),
        (Answer::Unavailable, _) => reply("503 Service Unavailable", "try later"),
        (Answer::Redirect, _) => reply("302 Found\r\nLocation: /elsewhere", ""),
        (Answer::Hang, _) => Ok(io::copy(&mut stream, &mut io::sink()).map(drop)?),
        (Answer::Flood | Answer::Trickle, _) => {
            stream.write_all(b"HTTP/1.0 200 OK\r\n\r\n")?;
            let (size, pause) = if matches!(answer, Answer::Flood) { (8192, 0) } else { (10, 100) };
            loop {
                stream.write_all(&vec![b'.'; size])?;
                std::thread::sleep(Duration::from_millis(pause));
            }
        }
    }
}

#[expect(clippy::needless_pass_by_value, reason = "every handler owns its connection")]
fn relay(client: TcpStream) -> Result<()> {
    let original = SockRef::from(&client).original_dst_v4()?;
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    socket.set_mark(MARK)?;
    socket.connect_timeout(&original, Duration::from_secs(2)).context("no answer")?;
    let server = TcpStream::from(socket);
    let copy = |mut from: &TcpStream, mut to: &TcpStream| {
        io::copy(&mut from, &mut to).and_then(|_| to.shutdown(Shutdown::Write))
    };
    std::thread::scope(|scope| {
        scope.spawn(|| copy(&client, &server));
        Ok(copy(&server, &client)?)
    })
}

//! One real request, on a thread of its own. Of the answer it keeps the status and the size, and nothing else.

use std::{io, sync::Arc, time::Instant};

use anyhow::{Context as _, Result};
use http::{HeaderName, HeaderValue, Method, Request, Response, header};
use http_body_util::{BodyExt as _, Empty};
use hyper::{
    body::{Body as _, Bytes, Incoming},
    client::conn::{http1, http2},
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use nettrace_core::{
    model::{HttpFailure, HttpRequest, HttpResult, HttpStage, MAX_BODY_BYTES, Probe, Purpose, SocketEnd},
    protocol::{RELEASE, Report},
    secret::Secret,
};
use socket2::Socket;
use tokio::{
    io::{AsyncRead, AsyncReadExt as _, AsyncWrite, AsyncWriteExt as _},
    net::TcpStream,
    sync::watch,
};
use tokio_rustls::TlsConnector;
use tracer_ebpf::identity::Tag;

use super::{
    socket::{ProbeSocket, end_for},
    tls,
};
use crate::agent::{Outbox, facts::http_proxy, netns::Namespace, now_ns, socket_options};

/// curl's limits on a response's headers.
const MAX_HEADERS: usize = 5000;
const MAX_HEADER_BYTES: u32 = 300 << 10;

pub struct Job {
    pub probe: Probe,
    pub request: HttpRequest,
    pub namespace: Option<Namespace>,
    pub tag: Tag,
    pub outbox: Outbox,
}

trait Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Stream for T {}

/// How far a request has got.
struct Progress {
    result: HttpResult,
    stage: HttpStage,
    since: Instant,
    /// When a part of the body last came.
    last_data: Option<Instant>,
}

impl Progress {
    fn enter(&mut self, next: HttpStage) {
        self.result.times.push((self.stage, self.since.elapsed()));
        (self.stage, self.since) = (next, Instant::now());
    }

    /// Whether some of the body came in the second half of the time that it has had.
    fn is_flowing(&self) -> bool {
        self.last_data.is_some_and(|last| last.elapsed() < self.since.elapsed() / 2)
    }
}

impl Job {
    /// It ends with its time, or as soon as the sender of `alive` is dropped.
    pub fn start(self, alive: watch::Receiver<()>) {
        std::thread::spawn(move || {
            let result = self.run(alive).unwrap_or_else(|error| {
                self.close(SocketEnd::NotSent(format!("{error:#}")));
                HttpResult {
                    failure: Some((HttpStage::Connect, HttpFailure::NotSent(format!("{error:#}")))),
                    ..HttpResult::default()
                }
            });
            self.outbox.send(Report::Fetched { probe: self.probe.id, result: Box::new(result) });
        });
    }

    fn close(&self, end: SocketEnd) {
        self.outbox.send(Report::Closed { probe: self.probe.id, end, at_ns: now_ns() });
    }

    /// Its errors are the agent's own.
    fn run(&self, mut alive: watch::Receiver<()>) -> Result<HttpResult> {
        let request = &self.request;
        self.namespace.as_ref().context("its network namespace is gone")?.enter()?;
        let identity: Arc<tls::NoClientCertificate> = Arc::default();
        let (tls, trust) =
            request.url.is_tls.then(|| tls::config(request, identity.clone())).transpose()?.unzip();
        let proxy =
            request.is_proxied.then(|| http_proxy::of_client(&request.files, &request.url)).transpose()?;
        let credentials = proxy.flatten().and_then(|(_, credentials)| credentials);
        let credentials = credentials.as_ref().map(sensitive).transpose()?;
        let socket = ProbeSocket::prepare(&self.probe, None, &self.tag)?;
        if let Purpose::Repeat { mss: Some(mss), .. } = request.purpose {
            socket.inner().set_tcp_mss(mss)?;
        }
        socket.inner().set_tcp_nodelay(true)?;
        let kept: Socket = socket.inner().try_clone()?;

        let result = HttpResult { trust: trust.flatten(), ..HttpResult::default() };
        let mut progress =
            Progress { result, stage: HttpStage::Connect, since: Instant::now(), last_data: None };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let outcome = runtime.block_on(async {
            tokio::select! {
                outcome = self.exchange(socket, tls, credentials, &mut progress) => outcome,
                () = tokio::time::sleep(request.wait) => Err(HttpFailure::TimedOut),
                _ = alive.changed() => Err(HttpFailure::TimedOut),
            }
        });
        let outcome = if progress.stage == HttpStage::Body {
            outcome
        } else {
            outcome.map_err(|failure| identity.excuse(failure))
        };
        if outcome == Err(HttpFailure::TimedOut) && progress.stage == HttpStage::Connect {
            self.close(SocketEnd::Abandoned);
        }
        progress.result.limit = socket_options::tcp_info(&kept).and_then(|info| info.limit());
        progress.result.is_acknowledged = socket_options::unacknowledged_bytes(&kept) == Some(0);
        // A server that is still sending is told to stop, and no closing handshake lingers behind a fault.
        if outcome.is_err() || progress.result.bytes >= MAX_BODY_BYTES {
            kept.set_linger(Some(std::time::Duration::ZERO))?;
        }
        progress.result.is_cut_short = outcome == Err(HttpFailure::TimedOut) && progress.is_flowing();
        if !progress.result.is_cut_short {
            progress.result.failure = outcome.err().map(|failure| (progress.stage, failure));
        }
        progress.enter(progress.stage);
        Ok(progress.result)
    }

    async fn connect(&self, mut socket: ProbeSocket) -> io::Result<TcpStream> {
        let (at_ns, sent) = (now_ns(), socket.send(&self.probe, &self.tag));
        self.outbox.send(Report::Sent { probe: self.probe.id, from: socket.local_address(), at_ns });
        let stream = sent.and_then(|()| TcpStream::from_std(socket.into_inner().into()))?;
        stream.writable().await?;
        stream.take_error()?.map_or(Ok(stream), Err)
    }

    async fn exchange(
        &self,
        socket: ProbeSocket,
        tls: Option<rustls::ClientConfig>,
        credentials: Option<HeaderValue>,
        progress: &mut Progress,
    ) -> Result<(), HttpFailure> {
        let (url, connected) = (&self.request.url, self.connect(socket).await);
        self.close(connected.as_ref().map_or_else(end_for, |_| SocketEnd::Answered { full_size: None }));
        let mut stream: Box<dyn Stream> = Box::new(connected.map_err(failure)?);

        if matches!(self.request.purpose, Purpose::Greeting { .. }) {
            progress.enter(HttpStage::Greeting);
            progress.result.bytes = stream.read(&mut [0]).await.map_err(failure)? as u64;
            return Ok(());
        }

        let mut is_http2 = false;
        if let Some(config) = tls {
            if self.request.is_proxied {
                progress.enter(HttpStage::Tunnel);
                stream = self.tunnel(stream, credentials.clone()).await?;
            }
            progress.enter(HttpStage::Tls);
            let name = url.host.trim_end_matches('.').to_owned().try_into().map_err(not_sent)?;
            let secured = TlsConnector::from(Arc::new(config))
                .connect(name, stream)
                .await
                .map_err(|error| tls::failure(&error))?;
            let session = secured.get_ref().1;
            let is_latest = session.protocol_version() == Some(rustls::ProtocolVersion::TLSv1_3);
            progress.result.tls_version = Some(if is_latest { "TLS 1.3" } else { "TLS 1.2" }.to_owned());
            is_http2 = session.alpn_protocol() == Some(b"h2");
            stream = Box::new(secured);
        }

        if matches!(self.request.purpose, Purpose::Certificate { .. }) {
            // The server may have hung up already, and its certificate has passed.
            let _ = stream.shutdown().await;
            return Ok(());
        }

        progress.enter(HttpStage::Response);
        let message = self.message(is_http2, credentials.filter(|_| !url.is_tls)).map_err(not_sent)?;
        let response = send(stream, message, is_http2).await.map_err(failure)?;
        progress.result.status = Some(response.status().as_u16());
        progress.result.http_version = Some(format!("{:?}", response.version()).replace("2.0", "2"));
        progress.result.has_length = response.body().size_hint().exact().is_some();

        progress.enter(HttpStage::Body);
        let mut body = response.into_body();
        while progress.result.bytes < MAX_BODY_BYTES
            && let Some(frame) = body.frame().await
        {
            let length = frame.map_err(failure)?.data_ref().map_or(0, Bytes::len);
            progress.result.bytes = MAX_BODY_BYTES.min(progress.result.bytes + length as u64);
            progress.last_data = Some(Instant::now());
        }
        Ok(())
    }

    async fn tunnel(
        &self,
        stream: Box<dyn Stream>,
        credentials: Option<HeaderValue>,
    ) -> Result<Box<dyn Stream>, HttpFailure> {
        let server = self.request.url.host_and_port();
        let mut message =
            Request::connect(&server).header(header::HOST, &server).body(Empty::new()).map_err(not_sent)?;
        message.headers_mut().extend(credentials.map(|value| (header::PROXY_AUTHORIZATION, value)));
        let response = send(stream, message, false).await.map_err(failure)?;
        if !response.status().is_success() {
            return Err(HttpFailure::Refused(response.status().as_u16()));
        }
        Ok(Box::new(TokioIo::new(hyper::upgrade::on(response).await.map_err(failure)?)))
    }

    fn message(
        &self,
        is_http2: bool,
        credentials: Option<HeaderValue>,
    ) -> Result<Request<Empty<Bytes>>, http::Error> {
        let request = &self.request;
        let (url, private) = (&request.url, &request.private);
        let host = private.host().map_or_else(|| url.authority(), str::to_owned);
        let path = format!("{}{}", url.path, private.query.as_ref().map_or("", Secret::expose));
        let target = match () {
            () if is_http2 => format!("https://{host}{path}"),
            () if request.is_proxied && !url.is_tls => format!("http://{}{path}", url.authority()),
            () => path,
        };
        let method = if request.is_head { Method::HEAD } else { Method::GET };
        let mut message = Request::builder().method(method).uri(target).body(Empty::new())?;
        let headers = message.headers_mut();
        headers.extend((!is_http2).then(|| host.parse()).transpose()?.map(|value| (header::HOST, value)));
        for (name, value) in private.headers.iter().filter(|(name, _)| name != header::HOST.as_str()) {
            headers.append(name.parse::<HeaderName>()?, sensitive(value)?);
        }
        headers.entry(header::USER_AGENT).or_insert(format!("nettrace/{RELEASE}").parse()?);
        headers.entry(header::ACCEPT).or_insert(HeaderValue::from_static("*/*"));
        headers.extend(credentials.map(|value| (header::PROXY_AUTHORIZATION, value)));
        Ok(message)
    }
}

/// Its `Debug` shows nothing.
fn sensitive(secret: &Secret) -> Result<HeaderValue, header::InvalidHeaderValue> {
    let mut value: HeaderValue = secret.expose().parse()?;
    value.set_sensitive(true);
    Ok(value)
}

/// It is as lenient with the response's headers as curl is.
async fn send(
    stream: Box<dyn Stream>,
    message: Request<Empty<Bytes>>,
    is_http2: bool,
) -> hyper::Result<Response<Incoming>> {
    if is_http2 {
        let (mut sender, connection) = http2::Builder::new(TokioExecutor::new())
            .max_header_list_size(MAX_HEADER_BYTES)
            .handshake(TokioIo::new(stream))
            .await?;
        tokio::spawn(connection);
        return sender.send_request(message).await;
    }
    let (mut sender, connection) = http1::Builder::new()
        .max_headers(MAX_HEADERS)
        .allow_obsolete_multiline_headers_in_responses(true)
        .allow_spaces_after_header_name_in_responses(true)
        .ignore_invalid_headers_in_responses(true)
        .handshake(TokioIo::new(stream))
        .await?;
    tokio::spawn(connection.with_upgrades());
    sender.send_request(message).await
}

/// A server's own words, as in an HTTP/2 GOAWAY, are left out.
fn failure(error: impl Into<anyhow::Error>) -> HttpFailure {
    let error = error.into();
    let of_socket = error.chain().find_map(|cause| cause.downcast_ref::<io::Error>());
    HttpFailure::Error(of_socket.map_or(error.to_string(), ToString::to_string))
}

#[expect(clippy::needless_pass_by_value, reason = "it is given to map_err")]
fn not_sent(error: impl ToString) -> HttpFailure {
    HttpFailure::NotSent(error.to_string())
}

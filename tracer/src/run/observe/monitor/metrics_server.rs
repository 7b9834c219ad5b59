//! Serves a monitor's counters to Prometheus.

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use anyhow::{Context as _, Result};
use futures_util::{StreamExt as _, stream};
use http::{Request, Response, StatusCode, header::CONTENT_TYPE};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use nettrace_core::history::metrics::Metrics;
use tokio::{
    net::TcpListener,
    time::{sleep, timeout},
};

/// Clients that send nothing must not use up the monitor's descriptors.
const MAX_CLIENTS: usize = 16;
const CLIENT_TIME: Duration = Duration::from_secs(5);
const MAX_REQUEST_BYTES: usize = 16 << 10;

pub async fn start(address: SocketAddr, metrics: Arc<Mutex<Metrics>>) -> Result<()> {
    let listener =
        TcpListener::bind(address).await.with_context(|| format!("cannot serve metrics on {address}"))?;
    let clients = stream::poll_fn(move |context| listener.poll_accept(context).map(Some));
    tokio::spawn(clients.for_each_concurrent(MAX_CLIENTS, move |client| {
        let metrics = Arc::clone(&metrics);
        async move {
            let Ok((socket, _)) = client else { return sleep(CLIENT_TIME).await };
            let service = service_fn(|request| std::future::ready(respond(&request, &metrics)));
            let exchange = http1::Builder::new()
                .keep_alive(false)
                .max_buf_size(MAX_REQUEST_BYTES)
                .serve_connection(TokioIo::new(socket), service);
            let _ = timeout(CLIENT_TIME, exchange).await;
        }
    }));
    Ok(())
}

fn respond(request: &Request<Incoming>, metrics: &Mutex<Metrics>) -> http::Result<Response<String>> {
    if request.uri().path() != "/metrics" {
        return Response::builder()
            .status(StatusCode::NOT_FOUND)
            .body("The metrics are at /metrics.\n".to_owned());
    }
    let text = metrics.lock().unwrap_or_else(PoisonError::into_inner).render();
    Response::builder().header(CONTENT_TYPE, "text/plain; version=0.0.4").body(text)
}

//! The lab's real API server, behind a proxy that makes it slow, throttle, refuse or page.

use std::{net::TcpListener, path::Path, thread, time::Duration};

use anyhow::{Result, anyhow};
use serde_json::{Value, json};
use tiny_http::{Response, Server};

use crate::lab::Lab;

#[derive(Clone, Copy)]
pub enum Treatment {
    Pass,
    Delay(Duration),
    Ignore,
    Status(u16),
    /// One object a page, whatever was asked for.
    SmallPages,
    EndlessPages,
}

impl Lab {
    /// `work` gets a kubeconfig for the outside client. `treat` is shown each request's path and query.
    pub fn with_faulty_api<T>(
        &self,
        treat: impl Fn(&str) -> Treatment + Send,
        work: impl FnOnce(&Path) -> Result<T>,
    ) -> Result<T> {
        let listener = self.netns("client").run(|| Ok(TcpListener::bind("127.0.0.1:0")?))?;
        let mut config: Value = serde_json::from_slice(&std::fs::read(self.kubeconfig())?)?;
        config["clusters"][0]["cluster"] = json!({"server": format!("http://{}", listener.local_addr()?)});
        let kubeconfig = self.master.directory.join("faulty.kubeconfig");
        std::fs::write(&kubeconfig, config.to_string())?;

        let server = &Server::from_listener(listener, None).map_err(|error| anyhow!(error))?;
        thread::scope(|scope| {
            scope.spawn(move || {
                let mut ignored = Vec::new();
                for request in server.incoming_requests() {
                    match treat(request.url()) {
                        Treatment::Ignore => ignored.push(request),
                        treatment => drop(scope.spawn(move || {
                            let (status, body) = self.api_answer(request.url(), treatment);
                            request.respond(Response::from_string(body.to_string()).with_status_code(status))
                        })),
                    }
                }
            });
            let result = work(&kubeconfig);
            server.unblock();
            result
        })
    }

    fn api_answer(&self, url: &str, treatment: Treatment) -> (u16, Value) {
        let failure = |code: u16| {
            (code, json!({"kind": "Status", "status": "Failure", "code": code, "message": "not now"}))
        };
        let real = |url: &str| self.master.request("GET", url, None).map_or(failure(500), |list| (200, list));
        match treatment {
            Treatment::Status(code) => failure(code),
            Treatment::EndlessPages => (200, json!({"metadata": {"continue": "more"}, "items": []})),
            Treatment::SmallPages => real(&url.replace("limit=", "limit=1&asked=")),
            Treatment::Delay(time) => {
                thread::sleep(time);
                real(url)
            }
            Treatment::Pass | Treatment::Ignore => real(url),
        }
    }
}

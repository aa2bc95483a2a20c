//! A running broker and its virtual hosts, through the management API.

use std::{env, io::Write, net::TcpStream};

use reqwest::Method;
use serde_json::{Value, json};

use super::{Amqp, http_client};

/// Where a broker listens on loopback.
#[derive(Debug, Clone, Copy)]
pub struct Rabbit {
    pub port: u16,
    pub management_port: u16,
}

impl Rabbit {
    /// The broker that all tests share. A test that would disturb it starts a [`super::Node`].
    pub fn shared() -> Self {
        let port = |name| match env::var(name).map(|port| port.parse()) {
            Ok(Ok(port)) => port,
            _ => panic!("{name} is not set: use scripts/test, which starts the broker"),
        };
        Self { port: port("TEST_AMQP_PORT"), management_port: port("TEST_MANAGEMENT_PORT") }
    }

    pub fn management_url(&self) -> String {
        format!("http://127.0.0.1:{}", self.management_port)
    }

    pub async fn vhost(&self) -> Vhost {
        self.vhost_named(&unique("vhost")).await
    }

    pub async fn vhost_named(&self, name: &str) -> Vhost {
        self.put(&format!("vhosts/{name}"), json!({})).await;
        let vhost = Vhost { rabbit: *self, name: name.into() };
        vhost.permit("guest", [".*"; 3]).await;
        vhost
    }

    /// Makes a user, or changes its password.
    pub async fn set_user(&self, name: &str, password: &str) {
        let user = json!({ "password": password, "tags": "management" });
        self.put(&format!("users/{name}"), user).await;
    }

    /// GET /api/PATH. Null if there is no such thing. Counts in it lag by up to a second.
    pub async fn get(&self, path: &str) -> Value {
        self.request(Method::GET, path, String::new()).await
    }

    pub async fn put(&self, path: &str, body: Value) {
        self.request(Method::PUT, path, body.to_string()).await;
    }

    async fn request(&self, method: Method, path: &str, body: String) -> Value {
        let reading = method == Method::GET;
        let request = http_client()
            .request(method, format!("{}/api/{path}", self.management_url()))
            .basic_auth("guest", Some("guest"))
            .header("content-type", "application/json");
        let response = request.body(body).send().await.unwrap();
        let (status, text) = (response.status(), response.text().await.unwrap());
        if reading && status.as_u16() == 404 {
            return Value::Null;
        }
        assert!(status.is_success(), "{path}: {status} {text}");
        serde_json::from_str(&text).unwrap_or_default()
    }
}

/// A virtual host that one test has to itself. Dropping it deletes it.
pub struct Vhost {
    pub rabbit: Rabbit,
    pub name: String,
}

impl Vhost {
    /// On the shared broker.
    pub async fn new() -> Self {
        Rabbit::shared().vhost().await
    }

    pub fn url(&self) -> String {
        self.url_via(self.rabbit.port)
    }

    /// Through another port: a relay's, or another node's.
    pub fn url_via(&self, port: u16) -> String {
        format!("amqp://guest:guest@127.0.0.1:{port}/{}", self.name)
    }

    pub fn url_as(&self, user: &str, password: &str) -> String {
        self.url().replace("guest:guest", &format!("{user}:{password}"))
    }

    pub async fn amqp(&self) -> Amqp {
        Amqp::connect(&self.url()).await
    }

    /// Makes a user with the configure, write and read patterns here, and returns its name.
    pub async fn user(&self, password: &str, patterns: [&str; 3]) -> String {
        let name = unique("user");
        self.rabbit.set_user(&name, password).await;
        self.permit(&name, patterns).await;
        name
    }

    pub async fn permit(&self, user: &str, [configure, write, read]: [&str; 3]) {
        let permissions = json!({ "configure": configure, "write": write, "read": read });
        self.rabbit.put(&format!("permissions/{}/{user}", self.name), permissions).await;
    }

    /// One of this host's `queues` or `exchanges`; null if it does not exist.
    pub async fn describe(&self, kind: &str, name: &str) -> Value {
        self.rabbit.get(&format!("{kind}/{}/{name}", self.name)).await
    }

    /// This host's `queues`, `exchanges`, `bindings`, `consumers`, `connections` or `channels`.
    pub async fn list(&self, kind: &str) -> Vec<Value> {
        let path = match kind {
            "connections" | "channels" => format!("vhosts/{}/{kind}", self.name),
            _ => format!("{kind}/{}", self.name),
        };
        serde_json::from_value(self.rabbit.get(&path).await).unwrap()
    }
}

impl Drop for Vhost {
    // Idle queues cost the shared broker CPU. This cannot await, and the broker may be gone.
    fn drop(&mut self) {
        if let Ok(mut socket) = TcpStream::connect(("127.0.0.1", self.rabbit.management_port)) {
            let guest = "authorization: Basic Z3Vlc3Q6Z3Vlc3Q=";
            let headers = format!("host: localhost\r\nconnection: close\r\n{guest}");
            let _ =
                write!(socket, "DELETE /api/vhosts/{} HTTP/1.1\r\n{headers}\r\n\r\n", self.name);
            // The broker abandons a request whose socket closes.
            std::thread::spawn(move || std::io::copy(&mut socket, &mut std::io::sink()));
        }
    }
}

/// A name that no other test uses.
pub fn unique(prefix: &str) -> String {
    format!("{prefix}-{:016x}", rand::random::<u64>())
}

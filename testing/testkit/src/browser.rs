//! Headless Chromium in a network namespace, driven through WebDriver.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde_json::{Value, json};

use crate::http::Client;
use crate::{MissingPrerequisite, Netns, Process, TIMEOUT, tool, wait_until};

const DRIVER: &str = "http://127.0.0.1:9515";

pub struct Browser {
    client: Client,
    session: String,
    _driver: Process,
}

impl Browser {
    pub fn start(netns: &Netns) -> Result<Self, MissingPrerequisite> {
        let chromium = tool("chromium")?;
        let mut command = netns.command(tool("chromedriver")?);
        command.arg("--port=9515").env("HOME", netns.dir());
        let driver = Process::spawn("chromedriver", &mut command);
        let client = Client::plain(netns);
        wait_until("chromedriver to listen", TIMEOUT, || {
            client.send("GET", &format!("{DRIVER}/status"), &[], "").is_ok()
        });

        let profile = format!("--user-data-dir={}", netns.dir().join("profile").display());
        let mut flags = vec![
            "--headless",
            "--disable-gpu",
            "--disable-quic",
            "--disable-dev-shm-usage",
            "--no-first-run",
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-sync",
            "--window-size=1280,900",
            &profile,
        ];
        // Chromium's sandbox refuses to run as root.
        if fs::metadata("/proc/self").is_ok_and(|process| process.uid() == 0) {
            flags.push("--no-sandbox");
        }
        let capabilities = json!({
            "goog:chromeOptions": {"binary": chromium, "args": flags},
            "goog:loggingPrefs": {"browser": "WARNING"},
        });
        let request = json!({"capabilities": {"alwaysMatch": capabilities}});
        let created = post(&client, &format!("{DRIVER}/session"), &request);
        Ok(Self {
            session: format!(
                "{DRIVER}/session/{}",
                created["sessionId"].as_str().expect("a session")
            ),
            client,
            _driver: driver,
        })
    }

    pub fn open(&self, file: &Path) {
        self.call("url", json!({"url": format!("file://{}", file.display())}));
    }

    /// Evaluates an expression in the page, and waits for it if it is a promise.
    pub fn evaluate(&self, expression: &str) -> Value {
        self.call(
            "execute/sync",
            json!({"script": format!("return {expression}"), "args": []}),
        )
    }

    /// Returns the visible text of the first element that a CSS selector matches.
    pub fn text(&self, selector: &str) -> String {
        let text = self.evaluate(&format!("document.querySelector({}).innerText", json!(selector)));
        text.as_str().expect("text").to_owned()
    }

    /// Clicks with the mouse where the element is, so the page may redraw it in the meantime.
    pub fn click(&self, selector: &str) {
        let rectangle = self.evaluate(&format!(
            "document.querySelector({}).getBoundingClientRect().toJSON()",
            json!(selector)
        ));
        let middle = |start: &str, size: &str| {
            let number = |key: &str| rectangle[key].as_f64().expect("a number");
            (number(start) + number(size) / 2.0) as i64
        };
        let actions = json!([
            {"type": "pointerMove", "x": middle("x", "width"), "y": middle("y", "height")},
            {"type": "pointerDown", "button": 0},
            {"type": "pointerUp", "button": 0},
        ]);
        self.call(
            "actions",
            json!({"actions": [{"type": "pointer", "id": "mouse", "actions": actions}]}),
        );
    }

    /// Presses each key in turn. WebDriver gives keys such as Enter characters of their own.
    pub fn press(&self, keys: &str) {
        let actions: Vec<_> = keys
            .chars()
            .flat_map(|key| ["keyDown", "keyUp"].map(|action| json!({"type": action, "value": key})))
            .collect();
        self.call(
            "actions",
            json!({"actions": [{"type": "key", "id": "keyboard", "actions": actions}]}),
        );
    }

    /// `scheme` is `light` or `dark`.
    pub fn prefer_color_scheme(&self, scheme: &str) {
        let params = json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]});
        self.call(
            "goog/cdp/execute",
            json!({"cmd": "Emulation.setEmulatedMedia", "params": params}),
        );
    }

    /// Returns the console's warnings and errors since the last call.
    pub fn console(&self) -> Value {
        self.call("se/log", json!({"type": "browser"}))
    }

    fn call(&self, command: &str, body: Value) -> Value {
        post(&self.client, &format!("{}/{command}", self.session), &body)
    }
}

impl Drop for Browser {
    /// Killing the driver would leave the browser running.
    fn drop(&mut self) {
        _ = self.client.send("DELETE", &self.session, &[], "");
    }
}

fn post(client: &Client, url: &str, body: &Value) -> Value {
    let headers = [("Content-Type", "application/json")];
    let response = client
        .send("POST", url, &headers, &body.to_string())
        .expect("reach chromedriver");
    assert_eq!(response.status, 200, "{body}: {}", response.body);
    serde_json::from_str::<Value>(&response.body).expect("JSON from chromedriver")["value"].take()
}

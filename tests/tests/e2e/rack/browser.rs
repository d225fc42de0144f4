//! Headless Chromium, driven through WebDriver.

use std::fs;
use std::path::Path;
use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use harness::{Process, Testbed};
use serde_json::{Value, json};
use tests::{TestResult, eventually};

/// A WebDriver session with headless Chromium.
pub(super) struct Browser {
    url: String,
    _driver: Process,
}

/// Sends a WebDriver request, and returns the reply's `value`. Fails with the driver's message.
fn post(url: &str, body: &Value) -> TestResult<Value> {
    let agent = ureq::Agent::from(
        ureq::Agent::config_builder().proxy(None).http_status_as_error(false).build(),
    );
    let mut reply = agent.post(url).send(body.to_string())?;
    let mut json: Value = serde_json::from_str(&reply.body_mut().read_to_string()?)?;
    if reply.status().is_success() {
        Ok(json["value"].take())
    } else {
        Err(json["value"]["message"].to_string().into())
    }
}

impl Browser {
    pub(super) fn start(testbed: &Testbed) -> TestResult<Self> {
        let (driver, mut output) = Process::spawn(
            testbed,
            "chromedriver",
            Command::new("chromedriver").arg("--port=9515"),
        )?;
        output.expect("started successfully")?;
        let profile = format!("--user-data-dir={}", testbed.unique_path("profile").display());
        // The test runs as root in its namespaces, and Chromium refuses to sandbox itself as root.
        let arguments = [
            "--headless",
            "--no-sandbox",
            "--disable-gpu",
            "--hide-scrollbars",
            "--disable-background-networking",
            "--window-size=1280,1340",
            &profile,
        ];
        let capabilities = json!({ "acceptInsecureCerts": true, "goog:chromeOptions": { "args": arguments }, "goog:loggingPrefs": { "browser": "ALL" } });
        let session = post(
            "http://127.0.0.1:9515/session",
            &json!({ "capabilities": { "alwaysMatch": capabilities } }),
        )?;
        Ok(Self {
            url: format!(
                "http://127.0.0.1:9515/session/{}",
                session["sessionId"].as_str().unwrap_or_default()
            ),
            _driver: driver,
        })
    }

    /// Sends the browser a WebDriver `command`.
    pub(super) fn call(&self, command: &str, body: Value) -> TestResult<Value> {
        post(&format!("{}/{command}", self.url), &body)
    }

    /// Runs the WebDriver command `action` on the first element that matches `selector`.
    fn element_command(&self, selector: &str, action: &str, body: Value) -> TestResult {
        let element =
            self.call("element", json!({ "using": "css selector", "value": selector }))?;
        let id = element
            .as_object()
            .and_then(|fields| fields.values().next()?.as_str())
            .unwrap_or_default();
        self.call(&format!("element/{id}/{action}"), body).map(drop)
    }

    pub(super) fn click(&self, selector: &str) -> TestResult {
        self.element_command(selector, "click", json!({}))
    }

    pub(super) fn open(&self, url: &str) -> TestResult {
        self.call("url", json!({ "url": url })).map(drop)
    }

    pub(super) fn type_in(&self, selector: &str, text: &str) -> TestResult {
        self.element_command(selector, "value", json!({ "text": text }))
    }

    /// Returns the value of the JavaScript `expression`, in which `all` is the visible elements that match `selector`.
    pub(super) fn evaluate(&self, selector: &str, expression: &str) -> TestResult<Value> {
        let script = format!(
            "const all = [...document.querySelectorAll(arguments[0])].filter(it => it.checkVisibility()); return {expression}"
        );
        self.call("execute/sync", json!({ "script": script, "args": [selector] }))
    }

    /// Runs a command of Chromium's DevTools protocol.
    pub(super) fn devtools(&self, command: &str, parameters: Value) -> TestResult<Value> {
        self.call("goog/cdp/execute", json!({ "cmd": command, "params": parameters }))
    }

    /// Double-clicks the place where `selector` is now, whatever is there by the second click.
    pub(super) fn double_click(&self, selector: &str) -> TestResult {
        let place = self
            .evaluate(selector, "(({ x, y }) => [x + 9, y + 9])(all[0].getBoundingClientRect())")?;
        for (kind, count) in [
            ("mouseMoved", 0),
            ("mousePressed", 1),
            ("mouseReleased", 1),
            ("mousePressed", 2),
            ("mouseReleased", 2),
        ] {
            let event = json!({ "type": kind, "x": place[0], "y": place[1], "button": "left", "clickCount": count });
            self.devtools("Input.dispatchMouseEvent", event)?;
        }
        Ok(())
    }

    /// Returns the texts of the visible elements that match `selector`.
    pub(super) fn texts(&self, selector: &str) -> TestResult<Vec<String>> {
        Ok(serde_json::from_value(self.evaluate(selector, "all.map(it => it.textContent)")?)?)
    }

    pub(super) fn wait_for_text(&self, selector: &str, text: &str) -> TestResult {
        let has_text = || Ok(self.texts(selector)?.iter().any(|shown| shown.contains(text)));
        let waited = eventually(&format!("{selector} has {text:?}"), has_text);
        Ok(waited.map_err(|error| format!("{error}: {:?}", self.texts("body")))?)
    }

    pub(super) fn log_in(&self, token: &str) -> TestResult {
        self.element_command("#token", "clear", json!({}))?;
        self.type_in("#token", token.trim()).and_then(|()| self.click("#login button"))
    }

    /// Asserts that no script has failed, and that the content policy has blocked nothing.
    pub(super) fn assert_no_errors(&self) -> TestResult {
        let log = self.call("se/log", json!({ "type": "browser" }))?;
        let mut entries = log.as_array().into_iter().flatten();
        assert!(
            entries.all(|entry| entry["level"] == "INFO" || entry["source"] == "network"),
            "{log}"
        );
        Ok(())
    }

    /// Saves a PNG image of the page as `target/tmp/NAME`.
    pub(super) fn save_screenshot(&self, name: &str) -> TestResult {
        let image = self.devtools("Page.captureScreenshot", json!({}))?;
        let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
        Ok(fs::write(path, BASE64_STANDARD.decode(image["data"].as_str().unwrap_or_default())?)?)
    }
}

//! The dashboard, in headless Chromium. The screenshots are left in `target/tmp`.

use std::fs;

use harness::Process;
use nix::sys::signal::Signal;
use rack::{Entry, VmState};
use serde_json::{Value, json};
use tests::{TestRack, TestResult, assert_refused, brickvm, eventually, in_sandbox};

use super::browser::Browser;
use super::{IDLE_PROBE, start_rack, start_trays};

const LONG_NAME: &str = "a-name-of-forty-letters-wwwwwwwwwwwwwwww";

/// Returns a browser in which the admin has logged in at `url`, over TLS.
fn log_in(rack: &TestRack, url: &str) -> TestResult<Browser> {
    let browser = Browser::start(&rack.testbed)?;
    browser.open(url)?;
    browser.log_in(&fs::read_to_string(rack.folder.join("admin.token"))?)?;
    browser.wait_for_text("#status", "Up to date").map(|()| browser)
}

/// Asserts that the page needs no scrolling sideways, and that no cell cuts off a button.
fn assert_fits(browser: &Browser) -> TestResult {
    let fits = "document.documentElement.scrollWidth <= innerWidth && all.every(it => it.scrollWidth <= it.clientWidth)";
    assert_eq!(browser.evaluate("td:has(button), tbody th", fits)?, true);
    Ok(())
}

#[test]
fn an_operator_logs_in_watches_and_works_on_a_vm_s_page() -> TestResult {
    in_sandbox(|testbed| {
        let (folder, mut command) = (testbed.unique_path("rack"), testbed.command());
        let (mut up, mut output) = Process::spawn(
            &testbed,
            "up",
            command.args(["rack", "up", "--state-dir"]).arg(&folder),
        )?;
        output.expect("The dashboard is at ")?;
        let (url, token) = (output.expect(",")?, folder.join("admin.token"));
        let run = |arguments: &str| {
            brickvm(&testbed, &format!("rack {arguments} --token-file {}", token.display()))
        };
        let probe = "--kernel shared/probe.elf --cache 16M --max-cache 32M --cmdline";
        run(&format!("create web {probe} fill;churn\t256\t2000000000 --memory 256M --replicas 1"))?;
        run(&format!("create database {probe} halt --memory 1G --replicas 2 --cpus 2"))?;

        let browser = Browser::start(&testbed)?;
        browser.open(&url)?;
        for (wrong, message) in [("wrong", "not valid"), ("wröng", "not a token")] {
            browser.log_in(wrong).and_then(|()| browser.wait_for_text("#login-error", message))?;
        }
        browser.log_in(&format!("“{}”", fs::read_to_string(&token)?.trim()))?;
        browser.wait_for_text("#summary", "2 of 2 VMs running; 2.3 GiB of 12 GiB lent")?;
        browser.wait_for_text("tr[data-vm=web]", "10.77.0.2")?;

        let markup = "<img/src=x/onerror=alert(1)>";
        browser.click("[data-action=create]")?;
        browser.type_in("[name=name]", "cache").and(browser.type_in("[name=cmdline]", "halt"))?;
        browser.type_in("[name=kernel]", markup).and(browser.click(".confirm"))?;
        browser.wait_for_text("dialog .bad", markup)?;
        browser.save_screenshot("dashboard-dialog.png")?;
        assert!(browser.texts("dialog img")?.is_empty());
        browser
            .type_in("[name=kernel]", &("\u{e003}".repeat(markup.len()) + "shared/probe.elf\n"))?;
        browser.wait_for_text("#summary", "3 of 3 VMs running")?;
        eventually("the dialog has closed", || Ok(browser.texts("dialog")?.is_empty()))?;
        browser.click("h1:not(#login *)")?;
        browser.wait_for_text("tr[data-vm=cache]", "running")?;
        browser.save_screenshot("dashboard-vms.png")?;

        browser.click("tr[data-vm=web] a")?;
        browser.wait_for_text("#holdings", "2 segments")?;
        browser.wait_for_text("figure[data-of=stall]", "now")?;
        browser.type_in("#keys", "\n<b>typed\n")?;
        browser.wait_for_text("#screen", "<b>typed")?;
        for (action, state) in [("pause", "paused"), ("resume", "running")] {
            browser.click(&format!("[data-action={action}]"))?;
            if action == "pause" {
                browser.wait_for_text("dialog h2", "Pause web?").and(browser.click(".confirm"))?;
            }
            browser.wait_for_text("#vm-title", state)?;
        }
        browser.wait_for_text("#events", "is being resumed")?;
        browser.save_screenshot("dashboard.png")?;
        browser.click("[data-action=checkpoint]").and(browser.type_in("[name=name]", "saved\n"))?;
        eventually("the dialog has closed", || Ok(browser.texts("dialog")?.is_empty()))?;
        browser
            .click("nav [href='#checkpoints']")
            .and(browser.wait_for_text("#checkpoints", "ready"))?;

        browser
            .click("nav [href='#bricks']")
            .and(browser.wait_for_text("[data-brick=memory1]", env!("CARGO_PKG_VERSION")))?;
        browser.click("[data-brick=memory1] [data-action=drain]").and(browser.click(".confirm"))?;
        browser.wait_for_text("[data-brick=memory1]", "drained")?;
        browser.save_screenshot("dashboard-bricks.png")?;
        browser.assert_no_errors()?;
        assert!(up.terminate()?.success());
        let vmms = |tray| {
            fs::read_dir(folder.join(format!("compute{tray}/vmms"))).map(Iterator::count).ok()
        };
        assert_eq!([1, 2, 3].map(vmms), [Some(0); 3]);
        assert!(!tests::sh("ip link")?.contains("brickvm"));
        Ok(())
    })
}

#[test]
fn trouble_comes_first_nothing_shifts_a_button_acts_once_and_no_login_reaches_the_next()
-> TestResult {
    in_sandbox(|testbed| {
        let mut rack = start_rack(testbed, 2, "")?;
        for name in [LONG_NAME, "secret"] {
            rack.run(&format!("create {name} {IDLE_PROBE} --replicas 1"))?;
        }
        let browser = log_in(&rack, &rack.urls[0])?;
        let layout =
            || browser.evaluate("#page button", "all.map(it => it.getBoundingClientRect().y)");
        let calm = layout()?;
        assert_fits(&browser)?;
        browser.double_click("[data-action=migrate]")?;
        browser.wait_for_text("dialog h2", &format!("Migrate {LONG_NAME} from"))?;
        browser.double_click(".confirm")?;
        browser.wait_for_text("#status", "accepted")?;
        rack.wait_for_state(LONG_NAME, VmState::Running)?;
        let audit: Vec<Entry> = rack.admin()?.get("/v1/audit")?;
        assert_eq!(audit.iter().filter(|entry| entry.text.contains("/migrate")).count(), 1);

        // A move to a host that has just frozen begins, and then fails.
        let vm = rack.vm("secret")?;
        let (other, brick) =
            (if vm.host.as_deref() == Some("c1") { "c2" } else { "c1" }, &vm.holdings[0].brick);
        rack.signal(other, Signal::SIGSTOP)?;
        assert_refused(rack.run("migrate secret"), &["secret could not move"]);
        rack.signal(other, Signal::SIGCONT)?;
        browser.wait_for_text("#trouble", "secret could not move")?;
        rack.signal(brick, Signal::SIGSTOP)?;
        browser.wait_for_text(
            "#trouble li:first-child",
            &format!("{brick} is silent. Stalled: secret."),
        )?;
        browser.wait_for_text(
            "#summary",
            "1 of 2 VMs running, 1 stalled; 128 MiB of 1 GiB lent, 1 GiB out of reach",
        )?;
        assert_eq!(layout()?, calm);
        browser.save_screenshot("dashboard-trouble.png")?;
        browser.devtools(
            "Emulation.setDeviceMetricsOverride",
            json!({ "width": 390, "height": 844, "deviceScaleFactor": 1, "mobile": false }),
        )?;
        browser.devtools(
            "Emulation.setEmulatedMedia",
            json!({ "features": [{ "name": "prefers-color-scheme", "value": "dark" }] }),
        )?;
        assert_fits(&browser).and(browser.save_screenshot("dashboard-narrow.png"))?;

        rack.run(&format!("declare-dead {brick}"))?;
        rack.signal(brick, Signal::SIGCONT)?;
        browser.wait_for_text("#trouble", "is back and can be activated")?;
        browser.click("nav [href='#bricks']").and(browser.wait_for_text("#bricks", "dead"))?;
        browser.click(&format!("[data-brick={brick}] [data-action=activate]"))?;
        browser.wait_for_text(&format!("[data-brick={brick}] .state"), "up")?;

        // The admin's last requests are answered only after the viewer has logged in.
        rack.run("project set other")?;
        let viewer = rack.run("token create guest --role viewer --project other")?;
        browser.open(&format!("{}/#vms/secret", rack.urls[0]))?;
        rack.signal("controller1", Signal::SIGSTOP)?;
        browser.wait_for_text("#status", "does not answer")?;
        browser.click("#logout").and(browser.log_in(&viewer))?;
        rack.signal("controller1", Signal::SIGCONT)?;
        browser.wait_for_text("#who", "guest (viewer of other)")?;
        assert_eq!(
            browser.evaluate(
                "main button",
                "[all.length, (document.body.outerHTML + location).includes('secret')]"
            )?,
            json!([0, false])
        );
        browser.assert_no_errors()
    })
}

#[test]
fn the_page_says_when_its_controller_is_frozen_dead_or_deposed() -> TestResult {
    in_sandbox(|testbed| {
        let mut rack = TestRack::new(testbed)?;
        let options = rack.start_etcd(1)? + " --timeout 4s";
        rack.start_controller("127.0.0.1", &options)?;
        rack.start_controller("127.0.0.1", &options)?;
        start_trays(&mut rack, 1, "")?;
        rack.run(&format!("create a {IDLE_PROBE} --replicas 1"))?;
        let browser = log_in(&rack, &rack.urls[0])?;
        let live_buttons = || browser.texts("#page button:enabled").map(|all| all.len());
        assert_eq!(live_buttons()?, 3);

        rack.signal("controller1", Signal::SIGSTOP)?;
        browser.wait_for_text("#status", "The controller does not answer. This data is")?;
        assert_eq!((live_buttons()?, browser.texts("#trouble li")?.len()), (0, 0));
        browser.save_screenshot("dashboard-stale.png")?;
        eventually("the other leads", || Ok(rack.leader().is_ok()))?;
        rack.signal("controller1", Signal::SIGCONT)?;
        browser.wait_for_text("#status", "This controller does not lead")?;
        assert_eq!(browser.evaluate("#status a", "all[0].origin")?, rack.urls[1]);

        rack.processes.remove("controller1");
        browser.wait_for_text("#status", "does not answer")?;
        rack.processes.remove("controller2");
        rack.restart("controller1")?;
        browser.wait_for_text("#status", "Up to date")?;
        eventually("the buttons work again", || Ok(live_buttons()? == 3))?;
        browser.assert_no_errors()
    })
}

#[test]
fn a_thousand_vms_are_paged_sorted_and_filtered() -> TestResult {
    in_sandbox(|testbed| {
        let mut rack = TestRack::new(testbed)?;
        rack.start_controller("127.0.0.1", "--timeout 1h")?;
        rack.start_brick(
            "m1",
            1,
            "$B brick --listen tcp://127.0.0.1:0 --capacity 200G --overcommit",
        )?;
        rack.start_brick(
            "c1",
            1,
            "$B rack agent --state-dir c1 --images images --capacity 16G --vcpus 1000",
        )?;
        // This host cannot run so many, so they are placed while the controller cannot tell that the agent is gone.
        rack.processes.remove("c1");
        let admin = rack.admin()?;
        for number in 1..=1000 {
            admin.post::<Value>("/v1/vms", json!({ "name": format!("vm{number}"), "kernel": "k", "guaranteed_mib": 2 + number % 100, "cache_mib": 8, "replicas": 1 }))?;
        }
        let browser = log_in(&rack, &rack.urls[0])?;
        browser.wait_for_text(".pager", "1–50 of 1,000 VMs")?;
        browser.click("[data-turn='1']")?;
        assert_eq!(browser.texts("tbody th")?[..2], ["vm51", "vm52"]);
        browser.click("[data-sort=Memory]").and(browser.click("[data-sort=Memory]"))?;
        assert_eq!(browser.texts("[data-label=Memory]")?[9..11], ["101 MiB", "100 MiB"]);
        browser.type_in("#filter", "vm77")?;
        assert_eq!(browser.texts("tbody th")?.len(), 11);
        println!("a redraw takes {} ms", browser.evaluate("#filter", "(start => (all[0].value = '', all[0].dispatchEvent(new Event('input')), document.body.offsetHeight, performance.now() - start))(performance.now())")?);
        browser.assert_no_errors()
    })
}

//! A rack whose controllers, etcd members, agents and memory bricks are child processes of a test.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use harness::{Process, Testbed};
use images::Console;
use nix::sys::signal::Signal;
use rack::{BrickState, BrickView, Client, ClientTls, VmState, VmView};
use serde_json::Value;

use crate::{TestResult, eventually, stdout_of};

/// The processes of a rack, by name, and clients for its API.
pub struct TestRack {
    /// The testbed in which the processes run.
    pub testbed: Testbed,
    /// The working folder of all processes. It holds their state, `images`, tokens and
    /// certificates.
    pub folder: PathBuf,
    /// The binary that the processes run.
    pub program: PathBuf,
    /// The processes that have been started. Removing one kills it.
    pub processes: BTreeMap<String, Process>,
    /// The controllers' URLs, in the order of their numbers.
    pub urls: Vec<String>,
    /// The command line of each process, for [`Self::restart`].
    commands: BTreeMap<String, String>,
}

impl TestRack {
    /// Creates a rack with no processes. Its folder gets the probe as `images/shared/probe`, and
    /// one certificate for 127.0.0.1, 10.0.0.1 and 10.0.0.11 to 10.0.0.23, in `cert.pem`, `key.pem`
    /// and `ca.pem`.
    pub fn new(testbed: Testbed) -> TestResult<Self> {
        let folder = testbed.unique_path("rack");
        fs::create_dir_all(folder.join("images/shared"))?;
        fs::copy(testbed.probe_kernel(), folder.join("images/shared/probe"))?;
        let host = crate::brickvm(
            &testbed,
            &format!(
                "certificates {} --host 127.0.0.1,10.0.0.1{}",
                testbed.unique_path("authority").display(),
                String::from_iter((11..24).map(|host| format!(",10.0.0.{host}")))
            ),
        )?;
        for file in fs::read_dir(host.trim())?.flatten() {
            fs::copy(file.path(), folder.join(file.file_name()))?;
        }
        Ok(Self {
            program: testbed.command().get_program().into(),
            testbed,
            folder,
            processes: BTreeMap::new(),
            urls: Vec::new(),
            commands: BTreeMap::new(),
        })
    }

    /// Returns a command that runs `line` in the rack's folder, where `$B` is the binary.
    fn shell(&self, line: &str) -> Command {
        let mut shell = Command::new("sh");
        shell
            .args(["-c", &format!("exec {line}"), "sh"])
            .current_dir(&self.folder)
            .envs(self.testbed.env.clone())
            .env("B", &self.program);
        shell
    }

    /// Starts the command `line`, in which `$B` is the binary, as the process `name`. Kills any
    /// earlier process of that name.
    pub fn start(&mut self, name: &str, line: &str) -> TestResult {
        self.processes.remove(name);
        let (process, _) = Process::spawn(&self.testbed, name, &mut self.shell(line))?;
        self.commands.insert(name.into(), line.into());
        self.processes.insert(name.into(), process);
        Ok(())
    }

    /// Kills the process `name`, if it runs, and starts it again with the same command line.
    pub fn restart(&mut self, name: &str) -> TestResult {
        self.start(name, &self.commands[name].clone())
    }

    /// Starts an etcd cluster on loopback that requires client certificates. Returns the options
    /// with which a controller uses it.
    pub fn start_etcd(&mut self, members: usize) -> TestResult<String> {
        let comma_list =
            |text: fn(usize) -> String| Vec::from_iter((1..=members).map(text)).join(",");
        let cluster = comma_list(|member| format!("etcd{member}=http://127.0.0.1:238{member}"));
        for member in 1..=members {
            let (client, peer) =
                (format!("https://127.0.0.1:237{member}"), format!("http://127.0.0.1:238{member}"));
            self.start(
                &format!("etcd{member}"),
                &format!(
                    "etcd --name etcd{member} --logger zap --log-level error --initial-cluster {cluster} --listen-client-urls {client} \
                     --advertise-client-urls {client} --listen-peer-urls {peer} --initial-advertise-peer-urls {peer} \
                     --cert-file cert.pem --key-file key.pem --client-cert-auth --trusted-ca-file ca.pem"
                ),
            )?;
        }
        let members = comma_list(|member| format!("127.0.0.1:237{member}"));
        Ok(format!(
            "--store etcds://{members} --store-ca ca.pem --store-cert cert.pem --store-key key.pem"
        ))
    }

    /// Starts the next of `controller1`, `controller2` and so on at `address`, and waits until any
    /// controller leads.
    pub fn start_controller(&mut self, address: &str, options: &str) -> TestResult {
        let number = self.urls.len() + 1;
        self.urls.push(format!("https://{address}:760{number}"));
        let line = format!(
            "$B rack controller --listen {address}:760{number} --state-dir . --tls . {options}"
        );
        self.start(&format!("controller{number}"), &line)?;
        eventually("a controller leads", || Ok(self.leader().is_ok()))
    }

    /// Starts a compute or memory brick with `command` and the options that make it join the rack.
    /// Waits until it is up.
    pub fn start_brick(&mut self, name: &str, tray: usize, command: &str) -> TestResult {
        let urls = self.urls.join(",");
        self.start(name, &format!("{command} --controller {urls} --token-file brick.token --tls . --name {name} --tray {tray}"))?;
        self.wait_for_brick(name, BrickState::Up)
    }

    /// Returns a client of the controllers at `urls`, with the token in `file`.
    pub fn client(&self, urls: &[String], file: &str) -> TestResult<Client> {
        let mut tls = ClientTls::default();
        tls.authorities = Some(self.folder.join("ca.pem"));
        Ok(Client::new(urls, &fs::read_to_string(self.folder.join(file))?, &tls, false)?)
    }

    /// Returns a client of all controllers, with the admin's token.
    pub fn admin(&self) -> TestResult<Client> {
        self.client(&self.urls, "admin.token")
    }

    /// Returns the name of the controller that leads. Fails if none does.
    pub fn leader(&self) -> TestResult<String> {
        let leads = |url: &String| self.curl(&format!("--fail --max-time 2 {url}/health")).is_ok();
        Ok(format!(
            "controller{}",
            self.urls.iter().position(leads).ok_or("no controller leads")? + 1
        ))
    }

    /// Runs `curl` with the rack's certificate authority, and returns its output.
    pub fn curl(&self, arguments: &str) -> Result<String, String> {
        stdout_of(
            self.shell(&format!("curl -sS --noproxy '*' --cacert ca.pem {arguments}"))
                .output()
                .map_err(|error| error.to_string())?,
        )
    }

    /// Returns a command that runs `line` as a client with the token in the file `WHO.token`.
    fn client_shell(&self, who: &str, line: &str) -> Command {
        let mut shell = self.shell(line);
        shell.env("BRICKVM_CONTROLLER", self.urls.join(",")).env("BRICKVM_CA", "ca.pem");
        shell.env("BRICKVM_TOKEN_FILE", format!("{who}.token"));
        shell
    }

    /// Runs `brickvm rack` with the token in the file `WHO.token`. A shell reads the `arguments`.
    pub fn run_as(&self, who: &str, arguments: &str) -> Result<String, String> {
        let output = self.client_shell(who, &format!("timeout 300 $B rack {arguments}")).output();
        stdout_of(output.map_err(|error| error.to_string())?)
    }

    /// Runs `brickvm rack console` for the VM `name`, until the process is dropped.
    pub fn console(&self, name: &str) -> TestResult<(Process, Console)> {
        let mut command = self.client_shell("admin", &format!("$B rack console {name}"));
        Ok(Process::spawn(&self.testbed, "console", &mut command)?)
    }

    /// Waits until the VM `name` has printed `text`, at any time.
    pub fn wait_for_output(&self, name: &str, text: &str) -> TestResult {
        let (admin, name, mut log, mut from) = (self.admin()?, name.parse()?, Vec::new(), 0);
        let waited = eventually("the guest has printed the text", || {
            let output;
            (output, from) = admin.read_console(&name, from, std::time::Duration::from_secs(5))?;
            log.extend(output);
            Ok(String::from_utf8_lossy(&log).contains(text))
        });
        Ok(waited.map_err(|error| format!("{error}: {}", String::from_utf8_lossy(&log)))?)
    }

    /// Sends `signal` to the process `name`.
    pub fn signal(&mut self, name: &str, signal: Signal) -> TestResult {
        self.processes.get_mut(name).ok_or("there is no such process")?.signal(signal);
        Ok(())
    }

    /// Sends `signal` to the agent `host` and to all of its VMMs and balancers, as if the host had died or frozen.
    pub fn signal_host(&mut self, host: &str, signal: Signal) -> TestResult {
        self.signal(host, signal)?;
        let files = self.folder.join(host).display().to_string();
        crate::sh(&format!(
            "for pid in $(cat {files}/vmms/*/pid {files}/balancers/*/pid); do kill -{} $pid; done",
            signal as i32
        ))
        .map(drop)
    }

    /// Like [`Self::run_as`], with the admin's token.
    pub fn run(&self, arguments: &str) -> Result<String, String> {
        self.run_as("admin", arguments)
    }

    /// Returns the controller's view of all VMs.
    pub fn vms(&self) -> TestResult<Vec<VmView>> {
        Ok(self.admin()?.get("/v1/vms")?)
    }

    /// Returns the controller's view of the VM `name`.
    pub fn vm(&self, name: &str) -> TestResult<VmView> {
        Ok(self.admin()?.get(&format!("/v1/vms/{name}"))?)
    }

    /// Waits until the VM `name` meets `condition`, and returns a fresh view of it.
    pub fn wait_for_vm(
        &self,
        name: &str,
        condition: impl Fn(&VmView) -> bool,
    ) -> TestResult<VmView> {
        let waited = eventually("the VM meets the condition", || Ok(condition(&self.vm(name)?)));
        waited.map_err(|error| format!("{error}: {:?}", self.vm(name)))?;
        self.vm(name)
    }

    /// Waits until a VM is in `state`.
    pub fn wait_for_state(&self, name: &str, state: VmState) -> TestResult<VmView> {
        self.wait_for_vm(name, |vm| vm.state == state)
    }

    /// Waits until a brick is in `state`.
    pub fn wait_for_brick(&self, name: &str, state: BrickState) -> TestResult {
        let admin = self.admin()?;
        let is_in_state = || {
            admin
                .get::<BrickView>(&format!("/v1/bricks/{name}"))
                .is_ok_and(|brick| brick.state == state)
        };
        eventually(&format!("{name} is {state:?}"), || Ok(is_in_state()))
    }

    /// Returns the folder of the VMM that has `vm`. Its agent's `--state-dir` must be the agent's
    /// name.
    pub fn vmm_folder(&self, vm: &VmView) -> TestResult<PathBuf> {
        let (host, number) = vm.host.as_ref().zip(vm.vmm).ok_or("the VM has no host")?;
        Ok(self.folder.join(format!("{host}/vmms/{number}")))
    }

    /// Makes the probe in the VM `name` stop churning and check all of its pages. Panics if one is
    /// wrong.
    pub fn verify(&self, name: &str) -> TestResult {
        let vmm_folder = self.vmm_folder(&self.vm(name)?)?;
        let console = || fs::read_to_string(vmm_folder.join("console"));
        let before = console()?.len();
        fs::write(vmm_folder.join("input"), "\nverify\nverified\n")?;
        eventually("the probe has checked its pages", || {
            Ok(console()?[before..].contains("verified") || console()?.contains("WRONG"))
        })?;
        assert!(!console()?.contains("WRONG"));
        Ok(())
    }
}

/// Returns the `--id` of the VMM whose socket is in `folder`, if it answers and its guest runs.
pub fn running_vm_id(folder: &Path) -> Option<String> {
    let instance: Value = rest::Client::new(folder.join("api")).get("/").ok()?;
    instance["id"].as_str().filter(|_| instance["state"] == "Running").map(str::to_owned)
}

//! A fault whose names and addresses a seed draws, for the catalogue and for chaos runs, and the steps of its test.
//!
//! A new scenario is a script: see [`crate::field`].

use std::{any::Any, fmt::Display, time::Duration};

use anyhow::{Context as _, Result, bail, ensure};
use ipnet::IpNet;

use crate::{
    answer::{Answer, Finding, contains},
    client::Client,
    fixes,
    lab::{Lab, NODES},
    outcome::Outcome,
    system::eventually,
    world::{SERVICE_RANGE, World},
};

pub struct Scenario {
    pub name: &'static str,
    /// Changes what the fault needs to be otherwise in the world.
    pub shape: fn(&mut World),
    pub break_it: fn(&mut Lab) -> Result<Fault>,
    pub chaos: Chaos,
    /// Of a watch of the plain client.
    pub watched: Outcome,
    /// Of a trace without BTF.
    pub reduced: Outcome,
}

/// How a scenario mixes with others.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Chaos {
    /// It needs a working cluster while it is set up, so it goes first, and never with its like.
    First,
    Any,
    /// Other faults would miss their mark in its world, or are asked about in another way.
    Alone,
    /// It needs a target or flags of its own.
    Never,
}

impl Scenario {
    pub const fn new(name: &'static str, break_it: fn(&mut Lab) -> Result<Fault>) -> Self {
        Self {
            name,
            shape: |_| {},
            break_it,
            chaos: Chaos::Any,
            watched: Outcome::Solved,
            reduced: Outcome::Solved,
        }
    }

    pub const fn shaped(self, shape: fn(&mut World)) -> Self {
        Self { shape, ..self }
    }

    pub const fn with_dns(self) -> Self {
        self.shaped(|world| world.dns = true)
    }

    pub const fn chaos(self, chaos: Chaos) -> Self {
        Self { chaos, ..self }
    }

    pub const fn watched(self, watched: Outcome) -> Self {
        Self { watched, ..self }
    }

    pub const fn reduced(self, reduced: Outcome) -> Self {
        Self { reduced, ..self }
    }

    pub fn in_world(&self, mut world: World) -> World {
        (self.shape)(&mut world);
        world
    }

    /// Breaks the lab, checks the diagnosis, applies its fix and checks that it worked.
    pub fn run(&self, lab: &mut Lab) -> Result<Answer> {
        self.run_and_wait(lab, Duration::ZERO)
    }

    /// The same, and the fix must still hold after this time, in which a controller could undo it.
    pub fn run_and_wait(&self, lab: &mut Lab, time: Duration) -> Result<Answer> {
        let fault = (self.break_it)(lab)?;
        let answer = fault.diagnose(lab)?;
        lab.keep_recording(self.name)?;
        let finding = &answer.findings[0];
        ensure!(
            fault.mend.is_some() || !finding.commands.is_empty(),
            "the fix has no command: {}",
            finding.fix
        );
        fixes::apply_then(lab, &answer, |lab| {
            fault.mend.as_ref().map_or(Ok(()), |mend| mend(lab))?;
            fault.await_mended(lab).with_context(|| finding.fix.clone())?;
            if !time.is_zero() {
                std::thread::sleep(time);
                fault
                    .client_after
                    .as_ref()
                    .unwrap_or(&fault.client)
                    .check()
                    .context("the fix has not lasted")?;
            }
            Ok(())
        })?;
        let arguments = fault.arguments_after.clone().unwrap_or_else(|| fault.arguments(lab));
        lab.trace(&arguments)?.is("healthy").with_context(|| format!("after the fix: {}", finding.fix))?;
        Ok(answer)
    }
}

type Mend = Box<dyn Fn(&mut Lab) -> Result<()>>;

/// What a scenario did, and what nettrace must make of it.
pub struct Fault {
    pub cause: &'static str,
    /// Where the fix goes. Empty for a fault in the API or between nodes.
    pub nodes: Vec<String>,
    /// It fails while the fault lasts.
    pub client: Client,
    says: Vec<String>,
    commands: Option<usize>,
    arguments: Option<String>,
    mend: Option<Mend>,
    /// Where the fix changes what is called.
    client_after: Option<Client>,
    arguments_after: Option<String>,
    /// A policy goes on keeping other clients from the world's Service.
    is_isolated: bool,
    _held: Option<Box<dyn Any>>,
}

impl Fault {
    pub const fn new(cause: &'static str, client: Client) -> Self {
        Self {
            cause,
            nodes: Vec::new(),
            client,
            says: Vec::new(),
            commands: None,
            arguments: None,
            mend: None,
            client_after: None,
            arguments_after: None,
            is_isolated: false,
            _held: None,
        }
    }

    pub fn on(mut self, node: String) -> Self {
        self.nodes.push(node);
        self
    }

    /// Something that the finding's summary, evidence or fix must hold.
    pub fn says(mut self, words: impl Display) -> Self {
        self.says.push(words.to_string());
        self
    }

    /// How many commands the fix must have.
    pub fn with_commands(self, count: usize) -> Self {
        Self { commands: Some(count), ..self }
    }

    /// The default is `svc` and the world's Service.
    pub fn traced_with(self, arguments: impl Into<String>) -> Self {
        Self { arguments: Some(arguments.into()), ..self }
    }

    /// What a person does on reading the fix, where it is not all commands.
    pub fn mended_by(self, mend: impl Fn(&mut Lab) -> Result<()> + 'static) -> Self {
        Self { mend: Some(Box::new(mend)), ..self }
    }

    /// Whatever must live for as long as the scenario runs.
    pub fn holding(self, held: impl Any) -> Self {
        Self { _held: Some(Box::new(held)), ..self }
    }

    pub fn staying_isolated(self) -> Self {
        Self { is_isolated: true, ..self }
    }

    pub fn then(self, client: Client) -> Self {
        Self { client_after: Some(client), ..self }
    }

    pub fn then_traced_with(self, arguments: String) -> Self {
        Self { arguments_after: Some(arguments), ..self }
    }

    pub fn arguments(&self, lab: &Lab) -> String {
        self.arguments.clone().unwrap_or_else(|| lab.svc())
    }

    pub fn prove(&self) -> Result<anyhow::Error> {
        match self.client.check() {
            Ok(()) => bail!("the lab is not broken: {} reaches {}", self.client.from.0, self.client.target()),
            Err(error) => Ok(error),
        }
    }

    /// For a fault that a controller brings about in its own time.
    pub fn once_it_holds(self) -> Result<Self> {
        eventually("the fault takes effect", || self.prove()).map(|_| self)
    }

    pub fn diagnose(&self, lab: &Lab) -> Result<Answer> {
        self.prove()?;
        let answer = lab.trace(&self.arguments(lab))?;
        self.check(&answer).map(|()| answer)
    }

    pub fn check(&self, answer: &Answer) -> Result<()> {
        let finding = answer.only(self.cause)?;
        self.check_nodes(finding)?;
        let count = finding.commands.len();
        ensure!(self.commands.is_none_or(|wanted| wanted == count), "{count} commands in {}", finding.fix);
        contains(&finding.text(), &self.says)
    }

    pub fn check_nodes(&self, finding: &Finding) -> Result<()> {
        let is_right_node =
            finding.node.as_ref().map_or(self.nodes.is_empty(), |node| self.nodes.contains(node));
        let is_all = self.nodes.is_empty()
            || itertools::equal(itertools::sorted(&finding.nodes), itertools::sorted(&self.nodes));
        ensure!(is_right_node && is_all, "expected the nodes {:?}, got {finding:#?}", self.nodes);
        Ok(())
    }

    /// The client's own node may be a moment ahead of the others, so every node is asked.
    fn await_mended(&self, lab: &Lab) -> Result<()> {
        let client = self.client_after.as_ref().unwrap_or(&self.client);
        eventually("the fix works for a plain client", || client.check())?;
        if SERVICE_RANGE.parse::<IpNet>()?.contains(&client.to.ip()) {
            for node in NODES {
                let there = Client::new(&lab.node(node), client.to).once();
                eventually("the fix works on every node", || there.check())?;
            }
        }
        lab.await_outside_names()?;
        if self.is_isolated { Ok(()) } else { lab.await_service() }
    }
}

//! Putting `fi_getinfo` to the back end, and placing its answers among the others.

use std::ptr::null;

use super::copy::OwnedInfo;
use super::external::{self, Asked};
use super::layout::Abi;
use crate::abi::*;
use crate::backend::cards::Cards;
use crate::backend::{self, Backend, Services, need};
use crate::config::alert::alert_once;
use crate::config::value::NameFilter;
use crate::info::names::Selection;
use crate::info::{Info, Refusal, Request};
use crate::link::verbs::usable_interfaces;
use crate::plugin::Plugin;
use crate::provider::{Provider, core_of};

static SERVICES: Services =
    Services { logger: &crate::capi::log::LENT_LOGGER, abi_of: |api| Abi::of_api(api).0 };

pub fn load() -> Result<&'static Backend, &'static str> {
    backend::load(&SERVICES)
}

/// The back end's part in one request.
#[derive(Default)]
pub struct Part {
    cards: Vec<Cards>,
    /// `None` if it is not needed.
    outcome: Option<Result<&'static Backend, &'static str>>,
}

impl Part {
    /// Loads the back end if the request needs it.
    #[inline(never)]
    pub(super) fn of(selection: &Selection, hints: &Info, plugins: &[Plugin]) -> Self {
        let cards = need::cards(selection);
        Self { outcome: need::is_needed(selection, hints, &cards, plugins).then(load), cards }
    }

    /// For a call that names no provider.
    pub fn of_survey(filter: &NameFilter, plugins: &[Plugin]) -> Self {
        Self::of(&Selection { filter, hint: "", core_only: false }, &Box::default(), plugins)
    }

    pub fn backend(&self) -> Option<&'static Backend> {
        self.outcome?.ok()
    }

    pub(super) fn serves(&self, name: &str) -> bool {
        self.backend().is_some_and(|backend| backend.serves(name))
    }

    pub(super) fn is_for_card(&self, answer: &OwnedInfo) -> bool {
        self.cards.iter().any(|cards| drives(cards, answer))
    }

    /// # Safety
    /// `hints` is NULL or valid, with the sizes of `abi`.
    #[inline(never)]
    pub(super) unsafe fn ask(
        &self,
        request: &Request,
        hints: *const fi_info,
        abi: Abi,
    ) -> Result<Vec<OwnedInfo>, Refusal> {
        let Some(outcome) = self.outcome else { return Ok(Vec::new()) };
        let backend = outcome.map_err(|why| Refusal(format!("there is no back end: {why}")))?;
        let refusal = |why: &str| Refusal(format!("the back end {} {why}", backend.path.display()));
        let domain = &request.hints.domain;
        // It would not see them, and answer as if it had.
        let newer = [(8, domain.max_group_id > 0), (7, domain.max_ep_auth_key > 1)];
        let own_abi = Abi::of_api(backend.api_version);
        if newer.iter().any(|&(added, is_asked)| is_asked && own_abi.0 < added) {
            return Err(refusal("is older than a field of the hints"));
        }
        // MPICH asks for whatever `fi_version` says, which is Weft's.
        let version = request.version.min(backend.api_version);
        let asked = Asked { getinfo: backend.getinfo, version, abi: own_abi };
        // SAFETY: the caller's promise.
        let answers = unsafe { asked.call(request, hints, abi) };
        let mut answers = answers.map_err(|error| refusal(&format!("returned {error:?}")))?;
        let is_served = |name: &str| backend.serves(name) && external::plugin_for(name).is_none();
        answers.retain(|answer| is_served(&answer.prov_name()));
        let mut reason = refusal("has no other provider for it");
        answers.retain(|it| external::apply_ban(it, request).map_err(|why| reason = why).is_ok());
        if answers.is_empty() { Err(reason) } else { Ok(answers) }
    }

    /// Warns of cards that nobody drives. Returns whether a card that works has refused the request.
    #[inline(never)]
    pub(super) fn check_cards(&self, answers: &[OwnedInfo], plugins: &[Plugin]) -> bool {
        let is_in = |cards: &Cards, list: &[OwnedInfo]| list.iter().any(|it| drives(cards, it));
        let silent: Vec<_> = self.cards.iter().filter(|cards| !is_in(cards, answers)).collect();
        if silent.is_empty() {
            return false;
        }
        let survey = self.survey(plugins);
        let (working, idle): (Vec<_>, Vec<_>) =
            silent.into_iter().partition(|it| is_in(it, &survey));
        idle.into_iter().for_each(|cards| self.warn_of(cards));
        !working.is_empty() && !answers.iter().any(|answer| self.is_for_card(answer))
    }

    /// What the external providers offer to a request with no hints.
    fn survey(&self, plugins: &[Plugin]) -> Vec<OwnedInfo> {
        let request = Box::new(Request { version: version(1, 9), ..Default::default() });
        let selection = Selection { filter: &NameFilter::default(), hint: "", core_only: false };
        // SAFETY: there are no hints.
        unsafe {
            let ask = |plugin| external::ask(plugin, &request, &selection, null(), Abi::NEWEST);
            let lists = plugins.iter().map(ask).chain([self.ask(&request, null(), Abi::NEWEST)]);
            lists.flatten().flatten().collect()
        }
    }

    fn warn_of(&self, Cards { kind, providers, devices }: &Cards) {
        let ours = usable_interfaces().unwrap_or_default();
        if ours.iter().any(|(_, port)| devices.contains(&port.device)) {
            return;
        }
        let providers = providers.join(" or ");
        let why = match self.outcome {
            Some(Ok(backend)) => format!("{} offers no {providers}", backend.path.display()),
            Some(Err(why)) => why.into(),
            None => format!("the plugin for {providers} offers nothing"),
        };
        let others = match devices.len() - 1 {
            0 => String::new(),
            count => format!(" and {count} more"),
        };
        alert_once(&format!(
            "nothing drives the {kind} card {}{others}, as {why}; set FI_BACKEND to a \
             libfabric.so.1 that has {providers}, or FI_PROVIDER to do without the card",
            devices[0]
        ));
    }
}

fn drives(cards: &Cards, answer: &OwnedInfo) -> bool {
    cards.providers.contains(&core_of(&answer.prov_name()))
}

/// Whether an answer of ours would take a program off a card. MPI and NCCL start with hints that the
/// card may refuse, and ask for less only if they get nothing, or nothing but libfabric's `tcp`.
pub(super) fn would_displace_card(answer: &Info, request: &Request, selection: &Selection) -> bool {
    let core = core_of(answer.prov_name.as_deref().unwrap_or_default());
    let is_tempting = core == Provider::Hybrid.name()
        || core == Provider::Tcp.name() && request.hints.caps & FI_HMEM != 0;
    is_tempting && !selection.asks_for(core)
}

//! One look at a process, as JSON.

use std::process::Command;
use std::time::Instant;
use std::{env, fs};

use serde_json::{Map, Value, json};

use crate::mirror;

/// The lists that an endpoint has, each named after the library's kind of line.
pub const LISTS: [&str; 5] = ["traffic", "peers", "posted", "unexpected", "transmits"];
const TRIES: usize = 10;

pub struct Sample {
    pub pid: u32,
    taken: Instant,
    endpoints: Vec<Value>,
}

pub fn rows<'a>(of: &'a Value, list: &str) -> &'a [Value] {
    of[list].as_array().map_or(&[], Vec::as_slice)
}

fn parse(text: &str) -> Vec<Value> {
    let mut endpoints = Vec::new();
    for (kind, fields) in text.lines().filter_map(|line| line.split_once('\t')) {
        let field = |(name, value): (&str, &str)| {
            (name.into(), value.parse().map_or_else(|_| value.into(), Value::Number))
        };
        let mut row: Map<_, _> =
            fields.split('\t').filter_map(|it| it.split_once('=')).map(field).collect();
        if kind == "endpoint" {
            row.extend(LISTS.map(|list| (list.into(), json!([]))));
            endpoints.push(Value::Object(row));
        } else if let Some(Value::Array(list)) =
            endpoints.last_mut().and_then(|it| it.get_mut(kind))
        {
            list.push(row.into());
        }
    }
    endpoints
}

impl Sample {
    /// The error is a whole line for the user.
    pub fn take(pid: u32) -> Result<Self, String> {
        let failed = |error| format!("weft-stat: cannot run itself: {error}\n");
        let mut child = Command::new(env::current_exe().map_err(failed)?);
        child.args([mirror::OPTION, &pid.to_string()]).env_clear();
        for _ in 0..TRIES {
            let answer = child.output().map_err(failed)?;
            match answer.status.code() {
                None | Some(mirror::TRY_AGAIN) => {}
                Some(0) => {
                    let endpoints = parse(&String::from_utf8_lossy(&answer.stdout));
                    return Ok(Self { pid, taken: Instant::now(), endpoints });
                }
                Some(_) => return Err(String::from_utf8_lossy(&answer.stderr).into()),
            }
        }
        Err(format!(
            "weft-stat: cannot copy process {pid}: its queues change too fast, or \
             kernel.randomize_va_space is 0\n"
        ))
    }

    pub fn with_rates_since(mut self, earlier: &Self) -> Self {
        let seconds = (self.taken - earlier.taken).as_secs_f64();
        for endpoint in &mut self.endpoints {
            let is_it =
                |it: &&Value| ["address", "shard"].iter().all(|&key| it[key] == endpoint[key]);
            let before = earlier.endpoints.iter().find(is_it);
            let before = before.map_or(&[][..], |it| rows(it, "traffic"));
            for row in endpoint["traffic"].as_array_mut().into_iter().flatten() {
                let is_same =
                    |it: &&Value| ["link", "protocol"].iter().all(|&key| it[key] == row[key]);
                let then = before.iter().find(is_same).unwrap_or(&Value::Null);
                for name in ["sent", "sent_bytes", "received", "received_bytes"] {
                    let [now, then] = [&*row, then].map(|it| it[name].as_u64().unwrap_or(0));
                    let rate = now.saturating_sub(then) as f64 / seconds;
                    row[format!("{name}/s")] = json!(rate.round() as u64);
                }
            }
        }
        self
    }

    /// What its launcher has numbered it.
    fn rank(&self) -> Option<u64> {
        let environment = fs::read(format!("/proc/{}/environ", self.pid)).ok()?;
        let environment = String::from_utf8_lossy(&environment);
        let value =
            |name| environment.split('\0').find_map(|it| it.strip_prefix(name)?.parse().ok());
        ["PMI_RANK=", "PMIX_RANK=", "SLURM_PROCID="].into_iter().find_map(value)
    }

    pub fn to_json(&self) -> Value {
        json!({ "pid": self.pid, "rank": self.rank(), "endpoints": self.endpoints })
    }
}

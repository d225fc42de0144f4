//! The reply to `GET /metrics`, in Prometheus' text format.

use std::time::UNIX_EPOCH;

use axum::http::header::{CONTENT_TYPE, HeaderName};
use net::Tls;
use prometheus::proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType};
use prometheus::{TEXT_FORMAT, TextEncoder};

/// The names and the values of one sample's labels.
pub type Labels = Vec<(&'static str, String)>;
/// The header and the body of a reply.
pub type Response = ([(HeaderName, &'static str); 1], String);

/// The metric families of one response, as they are collected.
#[derive(Default)]
pub struct MetricFamilies(Vec<MetricFamily>);

impl MetricFamilies {
    /// Adds the family `brickvm_{name}`, unless it has no metrics, which the encoder would reject.
    pub fn add_family(&mut self, name: &str, help: &str, kind: MetricType, metrics: Vec<Metric>) {
        let mut family = MetricFamily::default();
        family.set_name(format!("brickvm_{name}"));
        family.set_help(help.to_owned());
        family.set_field_type(kind);
        family.set_metric(metrics);
        if !family.get_metric().is_empty() {
            self.0.push(family);
        }
    }

    /// Adds a family of labelled samples: counters if `name` ends in `_total`, and otherwise
    /// gauges.
    pub fn add_labelled(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (Labels, f64)>,
    ) {
        let metrics = samples.into_iter().map(|(labels, value)| {
            let pairs = labels.into_iter().map(|(name, value)| {
                let mut pair = LabelPair::default();
                pair.set_name(name.to_owned());
                pair.set_value(value);
                pair
            });
            let mut metric = Metric::default();
            let mut counter = Counter::default();
            let mut gauge = Gauge::default();
            counter.set_value(value);
            gauge.set_value(value);
            metric.set_counter(counter);
            metric.set_gauge(gauge);
            metric.set_label(pairs.collect());
            metric
        });
        let kind = if name.ends_with("_total") { MetricType::COUNTER } else { MetricType::GAUGE };
        self.add_family(name, help, kind, metrics.collect());
    }

    /// Adds a family that has one sample and no labels.
    pub fn add(&mut self, name: &str, help: &str, value: f64) {
        self.add_labelled(name, help, [(Vec::new(), value)]);
    }

    /// Adds a sample for each state in `all`: 1 for the `current` one, and 0 for the others.
    pub fn add_states<T: PartialEq>(
        &mut self,
        name: &str,
        help: &str,
        current: &T,
        all: &[(T, &str)],
    ) {
        let samples = all.iter().map(|(state, label)| {
            (vec![("state", (*label).to_owned())], (state == current).into())
        });
        self.add_labelled(name, help, samples);
    }

    /// Adds the expiry time of the TLS certificate, if there is one.
    pub fn add_certificate(&mut self, tls: Option<&Tls>) {
        let expiry = tls.and_then(|tls| tls.certificate().expires.duration_since(UNIX_EPOCH).ok());
        self.add_labelled(
            "certificate_expiry_timestamp_seconds",
            "When the certificate in use expires, in Unix time.",
            expiry.map(|time| (Vec::new(), time.as_secs_f64())),
        );
    }

    /// Encodes the families as an HTTP response.
    pub fn into_response(self) -> Response {
        let text = TextEncoder::new().encode_to_string(&self.0);
        ([(CONTENT_TYPE, TEXT_FORMAT)], text.expect("every family has a name and a metric"))
    }
}

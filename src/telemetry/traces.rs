//! W3C trace context, and a span for each call where a collector is set.

use std::{collections::HashMap, time::Duration};

use opentelemetry::{
    Context, KeyValue,
    propagation::TextMapPropagator,
    trace::{SpanKind, Status, TraceContextExt, Tracer, TracerProvider},
};
use opentelemetry_otlp::{SpanExporter, WithExportConfig};
use opentelemetry_sdk::{
    Resource,
    propagation::TraceContextPropagator,
    trace::{SdkTracer, SdkTracerProvider},
};

use crate::{
    config::{ConfigError, schema::Tracing},
    model::fields::{self, Fields},
};

const PARENT: &str = "traceparent";
const STATE: &str = "tracestate";

#[derive(Clone)]
pub struct Traces {
    export: Option<(SdkTracerProvider, SdkTracer)>,
}

/// The trace that a call belongs to.
#[derive(Clone)]
pub struct TraceContext {
    context: Context,
    headers: HashMap<String, String>,
}

impl Traces {
    pub fn check(settings: &Tracing) -> Result<(), ConfigError> {
        match settings.otlp_endpoint.as_deref().map(str::parse::<http::Uri>) {
            None => Ok(()),
            Some(Ok(uri)) if uri.scheme_str() == Some("http") => Ok(()),
            Some(_) => Err(ConfigError::at(
                "tracing.otlp_endpoint",
                "expected a URL such as http://127.0.0.1:4317",
            )),
        }
    }

    /// Needs the runtime, on which the exporter connects.
    pub fn start(settings: &Tracing) -> Result<Self, ConfigError> {
        let Some(endpoint) = &settings.otlp_endpoint else { return Ok(Self { export: None }) };
        let exporter = SpanExporter::builder().with_tonic().with_endpoint(endpoint).build();
        let provider = SdkTracerProvider::builder()
            .with_batch_exporter(
                exporter.map_err(|error| ConfigError::at("tracing.otlp_endpoint", error))?,
            )
            .with_resource(
                Resource::builder().with_service_name(settings.service_name.clone()).build(),
            )
            .build();
        let tracer = provider.tracer(env!("CARGO_PKG_NAME"));
        Ok(Self { export: Some((provider, tracer)) })
    }

    /// Joins the caller's trace. `None` where there is neither a trace nor a collector.
    pub fn begin(
        &self,
        method: &str,
        metadata: &http::HeaderMap,
        identity: &str,
    ) -> Option<TraceContext> {
        if self.export.is_none() && !metadata.contains_key(PARENT) {
            return None;
        }
        let header =
            |name: &str| Some((name.to_owned(), metadata.get(name)?.to_str().ok()?.to_owned()));
        let incoming: HashMap<_, _> = [PARENT, STATE].into_iter().filter_map(header).collect();
        let propagator = TraceContextPropagator::new();
        let mut context = propagator.extract(&incoming);
        if let Some((_, tracer)) = &self.export {
            let span = tracer
                .span_builder(method.trim_start_matches('/').to_owned())
                .with_kind(SpanKind::Server)
                .with_attributes([
                    KeyValue::new("rpc.system", "grpc"),
                    KeyValue::new("enduser.id", identity.to_owned()),
                ])
                .start_with_context(tracer, &context);
            context = context.with_span(span);
        }
        let mut headers = HashMap::new();
        propagator.inject_context(&context, &mut headers);
        headers.retain(|_, value| !value.is_empty());
        Some(TraceContext { context, headers })
    }

    /// Sends the spans that are still waiting.
    pub async fn flush(self) {
        if let Some((provider, _)) = self.export {
            let _ = tokio::task::spawn_blocking(move || {
                provider.shutdown_with_timeout(Duration::from_millis(300))
            })
            .await;
        }
    }
}

impl TraceContext {
    /// Adds the context to a message, unless it carries one of its own.
    pub fn stamp(&self, headers: &mut Fields) {
        if !headers.contains_key(PARENT) {
            for (name, value) in &self.headers {
                headers.entry(name.clone()).or_insert_with(|| fields::text(value));
            }
        }
    }

    /// The span itself ends when the last copy of this is dropped, so it covers a whole stream.
    pub fn record_failure(&self, reason: &str) {
        self.context.span().set_status(Status::error(reason.to_owned()));
    }
}

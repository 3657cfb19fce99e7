//! Rejects the malformed logical types of an Avro schema, which an Avro parser replaces with their underlying types.

use serde_json::{Map, Value};

use crate::row::find_closest_name;

/// Each logical type, with the types that it can annotate.
const LOGICAL_TYPES: [(&str, &[&str]); 13] = [
    ("decimal", &["bytes", "fixed"]),
    ("big-decimal", &["bytes"]),
    ("uuid", &["string", "fixed", "bytes"]),
    ("date", &["int"]),
    ("time-millis", &["int"]),
    ("time-micros", &["long"]),
    ("timestamp-millis", &["long"]),
    ("timestamp-micros", &["long"]),
    ("timestamp-nanos", &["long"]),
    ("local-timestamp-millis", &["long"]),
    ("local-timestamp-micros", &["long"]),
    ("local-timestamp-nanos", &["long"]),
    ("duration", &["fixed"]),
];

/// Checks `schema` and every schema in it.
pub fn validate_logical_types(schema: &Value) -> Result<(), String> {
    let schema = match schema {
        Value::Array(variants) => return variants.iter().try_for_each(validate_logical_types),
        Value::Object(schema) => schema,
        _ => return Ok(()),
    };
    if let Some(Value::String(logical_type)) = schema.get("logicalType") {
        validate_logical_type(logical_type, schema)?;
    }
    for field in schema.get("fields").and_then(Value::as_array).into_iter().flatten() {
        validate_field(field)
            .map_err(|reason| format!("field `{}`: {reason}", field["name"].as_str().unwrap_or_default()))?;
    }
    ["type", "items", "values"].iter().filter_map(|&name| schema.get(name)).try_for_each(validate_logical_types)
}

fn validate_field(field: &Value) -> Result<(), String> {
    let field_type = &field["type"];
    if let Some(logical_type) = field.get("logicalType") {
        let variants = field_type.as_array().map_or(std::slice::from_ref(field_type), Vec::as_slice);
        if variants.iter().all(|variant| variant.get("logicalType") != Some(logical_type)) {
            return Err("`logicalType` has no effect next to the field's name; move it into the field's `type`".into());
        }
    }
    validate_logical_types(field_type)
}

/// A name that resembles no logical type of the specification is an application's own, and is ignored.
fn validate_logical_type(name: &str, schema: &Map<String, Value>) -> Result<(), String> {
    let Some((_, base_types)) = LOGICAL_TYPES.iter().find(|(known_name, _)| *known_name == name) else {
        let known_names = LOGICAL_TYPES.map(|(known_name, _)| known_name);
        let completion = known_names.into_iter().find(|known_name| known_name.strip_suffix("-millis") == Some(name));
        return match completion.or_else(|| find_closest_name(name, known_names)) {
            Some(closest) => Err(format!("unknown logical type `{name}`; did you mean `{closest}`?")),
            None => Ok(()),
        };
    };
    let mut base = schema;
    while let Some(Value::Object(inner)) = base.get("type") {
        base = inner;
    }
    if !base.get("type").and_then(Value::as_str).is_some_and(|base_type| base_types.contains(&base_type)) {
        return Err(format!("the logical type `{name}` must annotate the type `{}`", base_types.join("` or `")));
    }
    match (name, base.get("size").and_then(Value::as_u64).filter(|_| base["type"] == "fixed")) {
        ("decimal", size_bytes) => validate_decimal(schema, size_bytes),
        ("uuid", Some(size_bytes)) if size_bytes != 16 => Err("a `uuid` on `fixed` must have the size 16".into()),
        ("duration", size_bytes) if size_bytes != Some(12) => Err("a `duration` must have the size 12".into()),
        _ => Ok(()),
    }
}

/// `size_bytes` is the size of the underlying `fixed`.
fn validate_decimal(schema: &Map<String, Value>, size_bytes: Option<u64>) -> Result<(), String> {
    let Some(precision @ 1..) = schema.get("precision").and_then(Value::as_u64) else {
        return Err("the logical type `decimal` needs a `precision` that is a positive integer".into());
    };
    if !schema.get("scale").is_none_or(|scale| scale.as_u64().is_some_and(|scale| scale <= precision)) {
        return Err("the `scale` of a `decimal` must be an integer from 0 to its precision".into());
    }
    match size_bytes {
        Some(size_bytes) if precision as f64 > (size_bytes as f64 * 8.0 - 1.0) * std::f64::consts::LOG10_2 => {
            Err(format!("a `decimal` with the precision {precision} does not fit in a `fixed` of {size_bytes} bytes"))
        }
        _ => Ok(()),
    }
}

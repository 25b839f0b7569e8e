//! Turns a layer of `moekern inspect --json` into options, for plain weights that hold all experts
//! in one tensor. It refuses any field that it would leave out.

use moekern::{
    Activation, Bank, DType, Error, LayerOptions, Matrix, Result, Routing, Status, Tensor,
};
use safetensors::SafeTensors;
use serde_json::Value;
use std::str::FromStr;

fn refusal(message: String) -> Error {
    let status = Status::Unsupported;
    Error { status, message }
}

/// A field that is left out is zero.
pub fn count(value: &Value) -> usize {
    value.as_u64().unwrap_or(0) as usize
}

fn number(value: &Value) -> f32 {
    value.as_f64().unwrap_or(0.0) as f32
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn constant<Enum: FromStr<Err = Error> + Default>(value: &Value) -> Result<Enum> {
    value.as_str().map_or(Ok(Enum::default()), str::parse)
}

pub fn dtype(name: &Value) -> Result<DType> {
    format!("MOEKERN_DTYPE_{}", text(name)).parse()
}

fn has_only(object: &Value, fields: &str) -> Result<()> {
    let mut keys = object.as_object().into_iter().flat_map(|all| all.keys());
    match keys.find(|key| !fields.split_whitespace().any(|field| field == *key)) {
        Some(key) => Err(refusal(format!("this example does not read `{key}`"))),
        None => Ok(()),
    }
}

fn single<'a>(object: &'a Value, field: &str) -> Result<&'a Value> {
    match object[field].as_array().map(Vec::as_slice) {
        Some([only]) => Ok(only),
        _ => Err(refusal(format!("this example needs one of `{field}`"))),
    }
}

fn routing(of: &Value) -> Result<Routing<'static>> {
    let fields = "top_k score groups top_groups group_rank renormalize scale sparsemixer_epsilon \
                  renormalize_epsilon rank_by logit_scale logit_softcap";
    has_only(of, fields)?;
    Ok(Routing {
        top_k: count(&of["top_k"]),
        score: constant(&of["score"])?,
        groups: count(&of["groups"]),
        top_groups: count(&of["top_groups"]),
        group_rank: constant(&of["group_rank"])?,
        renormalize: constant(&of["renormalize"])?,
        scale: number(&of["scale"]),
        sparsemixer_epsilon: number(&of["sparsemixer_epsilon"]),
        renormalize_epsilon: number(&of["renormalize_epsilon"]),
        rank_by: constant(&of["rank_by"])?,
        logit_scale: number(&of["logit_scale"]),
        logit_softcap: number(&of["logit_softcap"]),
        ..Default::default()
    })
}

fn activation(of: &Value) -> Result<Activation> {
    has_only(of, "function limit alpha up_offset softcap up_softcap")?;
    Ok(Activation {
        function: constant(&of["function"])?,
        limit: number(&of["limit"]),
        alpha: number(&of["alpha"]),
        up_offset: number(&of["up_offset"]),
        softcap: number(&of["softcap"]),
        up_softcap: number(&of["up_softcap"]),
    })
}

/// `width` is the number of its outputs, if it is part of a fused tensor.
fn matrix<'w>(
    of: &Value,
    width: usize,
    file: &SafeTensors<'w>,
    prefix: &str,
) -> Result<Matrix<'w>> {
    has_only(of, "first_expert experts encoding rows values")?;
    has_only(&of["values"], "name dtype shape")?;
    let name = format!("{prefix}{}", text(&of["values"]["name"]));
    let stored = file
        .tensor(&name)
        .map_err(|reason| refusal(reason.to_string()))?;
    let stored_as = Value::from(stored.dtype().to_string());
    let mut values = Tensor::new(stored.data(), dtype(&stored_as)?, stored.shape())?;
    if let (Some(rows), &[experts, all, inputs]) = (of.get("rows"), stored.shape()) {
        let strides = [all * inputs, count(&rows["step"]) * inputs, 1];
        values = values.view(
            count(&rows["first"]) * inputs,
            &[experts, width, inputs],
            &strides,
        )?;
    }
    let encoding = constant(&of["encoding"])?;
    Ok(Matrix {
        encoding,
        ..values.into()
    })
}

pub fn options<'w>(layer: &Value, file: &'w [u8]) -> Result<LayerOptions<'w>> {
    if layer["status"] != "runs" {
        return Err(refusal(format!("the layer is {layer}, but must run")));
    }
    let file = SafeTensors::deserialize(file)
        .map_err(|reason| refusal(format!("cannot read the checkpoint: {reason}")))?;
    let options = &layer["options"];
    has_only(options, "routing router banks identity_experts weighting")?;
    let bank = single(options, "banks")?;
    has_only(bank, "experts width activation gate up down")?;
    let (width, prefix) = (count(&bank["width"]), text(&layer["prefix"]));
    let read = |object, role| matrix(single(object, role)?, width, &file, prefix);
    Ok(LayerOptions {
        banks: vec![Bank {
            gate: bank.get("gate").map(|_| read(bank, "gate")).transpose()?,
            up: read(bank, "up")?,
            down: read(bank, "down")?,
            activation: activation(&bank["activation"])?,
            ..Default::default()
        }],
        routing: Some(routing(&options["routing"])?),
        router: Some(read(options, "router")?),
        identity_experts: count(&options["identity_experts"]),
        weighting: constant(&options["weighting"])?,
        ..Default::default()
    })
}

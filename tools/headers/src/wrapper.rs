//! Inline functions that only pass their arguments to an operation table.

use syn::{GenericArgument, PathArguments, ReturnType, Type, TypeBareFn, parse_quote};

use crate::Result;
use crate::module::Abi;
use crate::render::Renderer;

/// The function `name`, with the signature of the slot at `path`, which is `TABLE.SLOT`.
pub fn forward(renderer: &Renderer, name: &str, path: &str, optional: bool) -> Result<String> {
    let (table, slot) = path.split_once('.').ok_or("expected TABLE.SLOT")?;
    let TypeBareFn { inputs, output, .. } = signature(renderer.abi, table, slot)?;

    let function = quote::format_ident!("{name}");
    let prototype =
        renderer.cbindgen(&[parse_quote!(extern "C" { fn #function(#inputs) #output; })])?;
    let prototype = prototype.trim().trim_start_matches("extern ").trim_end_matches(';');

    let arguments: Vec<String> =
        inputs.iter().filter_map(|input| Some(input.name.as_ref()?.0.to_string())).collect();
    let ops = format!("{}->{}", arguments[0], table_field(renderer.abi, &inputs[0].ty, table)?);
    let mut body = String::new();
    if optional {
        body =
            format!("  if (!FI_CHECK_OP({ops}, struct {table}, {slot}))\n    return -FI_ENOSYS;\n");
    }
    let keyword = if *output == ReturnType::Default { "" } else { "return " };
    body += &format!("  {keyword}{ops}->{slot}({});\n", arguments.join(", "));
    Ok(format!("static inline {prototype} {{\n{body}}}\n"))
}

/// The function type inside a slot's `Option`.
fn signature<'a>(abi: &'a Abi, table: &str, slot: &str) -> Result<&'a TypeBareFn> {
    let mut fields = abi.structure(table)?.fields.iter();
    if let Some(field) = fields.find(|field| field.ident.as_ref().is_some_and(|name| name == slot))
        && let Type::Path(option) = &field.ty
        && let PathArguments::AngleBracketed(generics) = &option.path.segments[0].arguments
        && let GenericArgument::Type(Type::BareFn(function)) = &generics.args[0]
    {
        return Ok(function);
    }
    Err(format!("{table} has no slot {slot}").into())
}

/// The field of the handle's structure that points at `table`.
fn table_field(abi: &Abi, handle: &Type, table: &str) -> Result<String> {
    let handle = pointee(handle).ok_or("the first parameter is not a handle")?;
    let mut fields = abi.structure(&handle)?.fields.iter();
    let field = fields.find(|field| pointee(&field.ty).is_some_and(|name| name == table));
    let name = field.and_then(|field| field.ident.as_ref());
    Ok(name.ok_or_else(|| format!("{handle} has no {table}"))?.to_string())
}

fn pointee(pointer: &Type) -> Option<String> {
    let Type::Ptr(pointer) = pointer else { return None };
    let Type::Path(path) = &*pointer.elem else { return None };
    Some(path.path.get_ident()?.to_string())
}

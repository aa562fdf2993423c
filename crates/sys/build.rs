//! Generates the bindings in `names.txt`, for the server that pgrx is built for.

use std::error::Error;
use std::path::Path;

fn main() -> Result<(), Box<dyn Error>> {
    let (_, server) = pgrx_bindgen::detect_pg_config()?.remove(0);
    let lines = include_str!("names.txt").lines().filter(|line| !line.starts_with('#'));
    let (headers, names): (Vec<_>, Vec<_>) =
        lines.flat_map(str::split_whitespace).partition(|word| word.ends_with(".h"));
    let include = |it| format!("#if __has_include(\"{it}\")\n#include \"{it}\"\n#endif\n");
    let includes: Vec<_> = headers.iter().map(include).collect();
    // These only add fields to `Port`, which we do not bind, and would need Kerberos's and OpenSSL's headers.
    let start = "#include \"postgres.h\"\n#undef ENABLE_GSS\n#undef USE_OPENSSL\n".to_owned();
    bindgen::builder()
        .header_contents("includes.h", &(start + &includes.concat()))
        .clang_arg(format!("-I{}", server.includedir_server()?.display()))
        .clang_args(server.cppflags()?.to_string_lossy().split_whitespace())
        .allowlist_item(names.join("|"))
        .allowlist_recursively(false)
        .default_enum_style(bindgen::EnumVariation::ModuleConsts)
        .override_abi(bindgen::Abi::CUnwind, ".*")
        .wrap_unsafe_ops(true)
        .generate_comments(false)
        .parse_callbacks(Box::new(bindgen::CargoCallbacks::new()))
        .generate()?
        .write_to_file(Path::new(&std::env::var("OUT_DIR")?).join("bindings.rs"))?;
    Ok(())
}

//! Serves the dashboard's static files. They hold no secret: the page asks for a token, and uses
//! the API.

use axum::Router;
use axum::http::header;
use axum::routing::get;

/// The Content Security Policy: no foreign or inline resources, and no strings as markup.
const CONTENT_POLICY: &str = "default-src 'self'; frame-ancestors 'none'; form-action 'none'; base-uri 'none'; \
                      require-trusted-types-for 'script'";

/// The path, the media type and the contents of each file.
const FILES: [(&str, &str, &str); 13] = [
    ("/", "text/html; charset=utf-8", include_str!("../../dashboard/index.html")),
    ("/style.css", "text/css", include_str!("../../dashboard/style.css")),
    ("/icon.svg", "image/svg+xml", include_str!("../../dashboard/icon.svg")),
    ("/actions.js", "text/javascript", include_str!("../../dashboard/actions.js")),
    ("/api.js", "text/javascript", include_str!("../../dashboard/api.js")),
    ("/app.js", "text/javascript", include_str!("../../dashboard/app.js")),
    ("/bricks.js", "text/javascript", include_str!("../../dashboard/bricks.js")),
    ("/console.js", "text/javascript", include_str!("../../dashboard/console.js")),
    ("/dom.js", "text/javascript", include_str!("../../dashboard/dom.js")),
    ("/lists.js", "text/javascript", include_str!("../../dashboard/lists.js")),
    ("/trouble.js", "text/javascript", include_str!("../../dashboard/trouble.js")),
    ("/vm-page.js", "text/javascript", include_str!("../../dashboard/vm-page.js")),
    ("/vm-table.js", "text/javascript", include_str!("../../dashboard/vm-table.js")),
];

pub(super) fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    FILES.into_iter().fold(Router::new(), |router, (path, media_type, text)| {
        let headers = [
            (header::CONTENT_TYPE, media_type),
            (header::CONTENT_SECURITY_POLICY, CONTENT_POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::CACHE_CONTROL, "no-cache"),
        ];
        router.route(path, get((headers, text)))
    })
}

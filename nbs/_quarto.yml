project:
  type: website
  output-dir: _docs
  resources: [plotly.min.js]
  render: ["**/*.ipynb", "!runs/"]
website:
  title: irfail
format:
  html:
    theme: default
    toc: true
    tbl-colwidths: false
    code-overflow: wrap
    grid: {sidebar-width: 240px, body-width: 1000px, margin-width: 180px}
    html-math-method: mathml
    include-in-header:
      text: <script src="/plotly.min.js"></script>
metadata-files: [sidebar.yml]

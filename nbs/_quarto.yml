project:
  type: website
  output-dir: _docs
  render: ["*.ipynb"]

format:
  html:
    toc: true
    html-math-method: mathml  # needs no script or network
    grid: {body-width: 1000px, margin-width: 180px}
    fontsize: 0.95em
    code-overflow: wrap

website:
  title: NeuroCogMap companion
  search: true
  sidebar:
    style: docked
    collapse-level: 1
    contents:
      - index.ipynb
      - tutorial.ipynb
      - glossary.ipynb
      - {section: Core, contents: "0_core/*.ipynb"}
      - {section: The atlas, contents: "1_atlas/*.ipynb"}
      - {section: Failures, contents: "2_pathology/*.ipynb"}
      - {section: Humans, contents: "3_human/*.ipynb"}
      - {section: Self-knowledge, contents: "4_self_knowledge/*.ipynb"}
      - {section: Results, contents: "5_results/*.ipynb"}
      - {section: Running, contents: "6_run/*.ipynb"}

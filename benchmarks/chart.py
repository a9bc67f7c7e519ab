"""An SVG bar chart of throughput, for light and dark color schemes."""

from html import escape
from statistics import median

CHART_WIDTH = 720
LABEL_WIDTH = 130
MAX_BAR_WIDTH = 500
ROW_HEIGHT = 22
STYLE = """
text { font: 13px system-ui, sans-serif; fill: #24292f }
.title { font-weight: 600 }
.background { fill: #fff } .peer { fill: #a8b1bb } .highlight { fill: #1f6feb }
line { stroke: #24292f }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .background { fill: #0d1117 } .peer { fill: #59636e }
  line { stroke: #e6edf3 }
}
"""


def render_bar_chart(groups, highlighted_name):
    """Return SVG for `groups`, {title: {name: rates}}: a bar per median, a line per range."""
    scale = MAX_BAR_WIDTH / max(max(rates) for group in groups.values() for rates in group.values())
    elements = ['<text x="12" y="22">Messages per second: median and range</text>']
    y = 24
    for title, group in groups.items():
        y += ROW_HEIGHT + 8
        elements.append(f'<text class="title" x="12" y="{y}">{escape(title)}</text>')
        for name, rates in sorted(group.items(), key=lambda item: -median(item[1])):
            y += ROW_HEIGHT
            css_class = "highlight" if name == highlighted_name else "peer"
            elements.append(_render_bar(name, rates, css_class, y, scale))
    height = y + ROW_HEIGHT
    return (
        '<svg xmlns="http://www.w3.org/2000/svg" '
        f'viewBox="0 0 {CHART_WIDTH} {height}" width="{CHART_WIDTH}">\n<style>{STYLE}</style>\n'
        f'<rect class="background" width="{CHART_WIDTH}" height="{height}"/>\n'
        + "\n".join(elements)
        + "\n</svg>\n"
    )


def _render_bar(name, rates, css_class, y, scale):
    median_rate = median(rates)
    min_x = LABEL_WIDTH + min(rates) * scale
    max_x = LABEL_WIDTH + max(rates) * scale
    return (
        f'<text x="{LABEL_WIDTH - 8}" y="{y}" text-anchor="end">{escape(name)}</text>'
        f'<rect class="{css_class}" x="{LABEL_WIDTH}" y="{y - 13}" '
        f'width="{median_rate * scale:.1f}" height="17"/>'
        f'<line x1="{min_x:.1f}" x2="{max_x:.1f}" y1="{y - 4.5}" y2="{y - 4.5}"/>'
        f'<text x="{max_x + 6:.1f}" y="{y}">{median_rate:,.0f}</text>'
    )
